#include "lib/pipeline/orders.hpp"

namespace vit {
namespace {

using enum StageTask::Kind;

// Microbatches visit a stage's chunks in rounds. A round has at least one for each stage where there are that many,
// so that the first is back from the last stage when the next chunk wants it.
Range round_of(const PipelineShape& shape, int round) {
  return Range{0, shape.microbatches}.share(std::max(1, shape.microbatches / shape.stages), round);
}

// How many forwards a stage runs before the one that its first backward follows.
int warm_up(PipelineKind kind, const PipelineShape& shape, int stage) {
  const int stages_after = shape.stages - 1 - stage;
  if (kind == PipelineKind::gpipe) return shape.microbatches;
  if (shape.chunks == 1) return stages_after;
  return 2 * stages_after + (shape.chunks - 1) * static_cast<int>(round_of(shape, 0).size());
}

// ZB-H1, from Qi et al., "Zero Bubble Pipeline Parallelism". Later stages put their weight gradients off for longer,
// so input gradients hurry back up the pipeline, and what was put off fills the cool-down.
Order put_off_weight_gradients(const Order& whole, int microbatches, int lag) {
  Order order;
  int next = 0;
  for (const Move& move : whole) {
    const StageTask& task = move.front();
    order.push_back({{task.kind == backward ? backward_input : forward, task.microbatch}});
    if (task.kind == backward && task.microbatch >= lag) order.push_back({{backward_weight, next++}});
  }
  while (next < microbatches) order.push_back({{backward_weight, next++}});
  return order;
}

}  // namespace

Order forward_order(const PipelineShape& shape) {
  Order order;
  for (int round = 0; std::ssize(order) < Index{shape.microbatches} * shape.chunks; ++round) {
    const Range members = round_of(shape, round);
    for (int chunk = 0; chunk < shape.chunks; ++chunk) {
      for (Index i = members.begin; i < members.end; ++i) order.push_back({{forward, static_cast<int>(i), chunk}});
    }
  }
  return order;
}

// Warm up with some forwards, alternate in the steady state, and cool down with the backwards that are left.
Order training_order(PipelineKind kind, const PipelineShape& shape, int stage) {
  const Order forwards = forward_order(shape);
  const Index ahead = std::min<Index>(warm_up(kind, shape, stage), std::ssize(forwards));
  Order order;
  for (Index i = 0; i < std::ssize(forwards) + ahead; ++i) {
    const bool has_forward = i < std::ssize(forwards);
    if (has_forward) order.push_back(forwards[i]);
    if (i < ahead) continue;
    // With chunks the stages form a ring, which keeps in step only if every move of the steady state is equally long.
    if (!has_forward || shape.chunks == 1) order.emplace_back();
    const StageTask& earlier = forwards[i - ahead].front();
    order.back().push_back({backward, earlier.microbatch, shape.chunks - 1 - earlier.chunk});
  }
  return kind == PipelineKind::zero_bubble ? put_off_weight_gradients(order, shape.microbatches, stage) : order;
}

}  // namespace vit
