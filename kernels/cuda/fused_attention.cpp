#include "kernels/cuda/fused_attention.hpp"

#include <utility>
#include "kernels/causal_mask.hpp"

namespace vit::cuda {
namespace {

constexpr Index kBlock = 128;  // cuDNN's kernels work on this many queries or keys at most

// Backward keeps each query head's gradients in f32 until it has added them up.
Index bytes_for_rows(const AttentionHeads& op) {
  const AttentionShape& shape = op.shape;
  const Index rows =
      round_up(shape.queries.size(), kBlock) + (shape.group > 1 ? round_up(shape.keys.size(), kBlock) : 0);
  return op.is_backward() ? shape.group * rows * (4 * shape.head_dim + 16) : 0;
}

// Runs of at most `most` tasks, of whole samples if one fits. They have two sizes at most, and so two plans.
std::vector<Range> runs_of_tasks(const AttentionHeads& op, Index most) {
  const Index heads = op.shape.heads.size();
  const Index step = most >= heads ? most / heads * heads : most;
  const Index span = most >= heads ? op.tasks() : heads;
  std::vector<Range> runs;
  for (Index start = 0; start < op.tasks(); start += span) {
    for (Index task = start; task < start + span; task += step)
      runs.push_back({task, std::min(task + step, start + span)});
  }
  return runs;
}

// cuDNN takes no lone token, so the last piece may have one more than the others.
std::vector<Range> pieces_of(Range tokens, Index side) {
  std::vector<Range> pieces;
  for (Index first = 0; first + 1 < tokens.size(); first += side) pieces.push_back({first, first + side});
  pieces.back().end = tokens.size();
  return pieces;
}

// The tiles of one task. cuDNN writes each one's terms in 16 bits, and they are merged or added up in f32.
class Tiles {
 public:
  Tiles(cudaStream_t stream, Workspace& workspace, const AttentionHeads& op, Index side)
      : stream_(stream), queries_(pieces_of(op.shape.queries, side)), keys_(pieces_of(op.shape.keys, side)) {
    const AttentionShape& shape = op.shape;
    const DType dtype = op.q.first.dtype;
    const Index width = shape.group * shape.head_dim;
    query_term_ = {nullptr, dtype, side + 1, width};
    query_sums_ = {nullptr, DType::f32, side + 1, width};
    if (op.is_backward()) {
      key_term_ = {nullptr, dtype, side + 1, 2 * shape.head_dim};
      key_sums_ = {nullptr, DType::f32, shape.keys.size(), 2 * shape.head_dim};
    } else {
      log_sum_exp_ = {nullptr, DType::f32, shape.group, side + 1};
    }
    workspace.take({&query_term_, &query_sums_, &key_term_, &key_sums_, &log_sum_exp_});
  }

  // Calls visit(queries, keys, the attention between them, whether it is the queries' first) on each tile that is not
  // wholly masked. The tiles of some queries follow one another, and all queries have at least one.
  void for_each(const AttentionHeads& task, const auto& visit) const {
    const Index dim = task.shape.head_dim;
    for (const Range queries : queries_) {
      bool begun = false;
      for (const Range keys : keys_) {
        if (keys.end <= first_key_in_window(task.shape, queries.begin) && keys != keys_.back()) continue;
        AttentionHeads tile = task.tile(queries, keys);
        if (tile.shape.causal && tile.shape.keys.begin >= tile.shape.queries.end) break;
        Heads& result = task.is_backward() ? tile.d_q : tile.out;
        result = {query_term_.row_range({0, queries.size()}).col_range({0, dim}), 1, query_term_.cols,
                  task.shape.group};
        if (task.is_backward()) {
          tile.d_k = {key_term_.row_range({0, keys.size()}).col_range({0, dim}), 1, dim};
          tile.d_v = {key_term_.row_range({0, keys.size()}).col_range({dim, 2 * dim}), 1, dim};
        } else if (begun) {
          tile.log_sum_exp = log_sum_exp_.reshaped(task.shape.group, queries.size());
        }
        visit(queries, keys, tile, !std::exchange(begun, true));
      }
    }
  }

  void run(const AttentionHeads& task, CudnnAttention& cudnn) const {
    const Index dim = task.shape.head_dim;
    Tensor result = (task.is_backward() ? task.d_q : task.out).first;
    result.cols = query_sums_.cols;  // with the other heads of the group
    launch(stream_, Zero{key_sums_});
    for_each(task, [&](Range queries, Range keys, const AttentionHeads& tile, bool is_first) {
      cudnn.run(tile);
      const Tensor term = query_term_.row_range({0, queries.size()});
      const Tensor sums = query_sums_.row_range({0, queries.size()});
      if (task.is_backward() || is_first) {
        launch(stream_, DropoutAdd{.from = term, .to = sums, .plus = is_first ? Tensor{} : sums});
      } else {
        launch(stream_, MergeAttention{dim, term, tile.log_sum_exp, sums, task.log_sum_exp.col_range(queries)});
      }
      if (task.is_backward()) {
        const Tensor key_sums = key_sums_.row_range(keys);
        launch(stream_, DropoutAdd{.from = key_term_.row_range({0, keys.size()}), .to = key_sums, .plus = key_sums});
      }
      if (keys.end >= visible_keys(task.shape, queries.end - 1))
        launch(stream_, Copy{.from = sums, .to = result.row_range(queries)});
    });
    if (!task.is_backward()) return;
    launch(stream_, Copy{.from = key_sums_.col_range({0, dim}), .to = task.d_k.first});
    launch(stream_, Copy{.from = key_sums_.col_range({dim, 2 * dim}), .to = task.d_v.first});
  }

 private:
  cudaStream_t stream_;
  std::vector<Range> queries_;
  std::vector<Range> keys_;
  Tensor query_term_, query_sums_;  // of the result or of dQ
  Tensor key_term_, key_sums_;      // of dK beside dV
  Tensor log_sum_exp_;              // of a term
};

}  // namespace

// Of one task. Dropout needs a 16-bit mask for each score, and the deterministic backward stores each one's gradient.
// A window or documents need a bias, which the heads share.
Index FusedAttention::bytes_for_scores(const AttentionHeads& op, Index queries, Index keys) const {
  const Index copies = (op.dropout.active() ? 1 : 0) + (deterministic_ && op.is_backward() ? 1 : 0);
  return 2 * (copies * op.shape.group + (hides_early_keys(op.shape) ? 1 : 0)) * round_up(queries, kBlock) *
         round_up(keys, kBlock);
}

std::optional<Refusal> FusedAttention::run(const AttentionHeads& op) {
  const Index limit = launcher_.workspace().limit();
  const Index scores = bytes_for_scores(op, op.shape.queries.size(), op.shape.keys.size());
  if (scores > std::max(limit, bytes_for_scores(op, kBlock, kBlock))) {
    Index side = kBlock;
    while (bytes_for_scores(op, 2 * side, 2 * side) <= limit) side *= 2;
    return run_in_tiles(op, side);
  }
  const Index most = std::clamp<Index>(limit / std::max<Index>(1, scores + bytes_for_rows(op)), 1, op.tasks());
  const std::vector<Range> runs = runs_of_tasks(op, most);
  for (const Range tasks : {runs.front(), runs.back()}) {
    if (auto refusal = cudnn_->prepare(op.slice(tasks))) return refusal;
  }
  for (const Range tasks : runs) cudnn_->run(op.slice(tasks));
  return std::nullopt;
}

std::optional<Refusal> FusedAttention::run_in_tiles(const AttentionHeads& op, Index side) {
  const Tiles tiles(launcher_.stream(), sums_, op, side);
  std::optional<Refusal> refusal;
  tiles.for_each(op.slice({0, 1}),
                 [&](Range /*queries*/, Range /*keys*/, const AttentionHeads& tile, bool /*is_first*/) {
                   if (!refusal) refusal = cudnn_->prepare(tile);
                 });
  for (Index task = 0; task < op.tasks() && !refusal; ++task) tiles.run(op.slice({task, task + 1}), *cudnn_);
  return refusal;
}

}  // namespace vit::cuda
