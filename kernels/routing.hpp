// The arithmetic of routing, for one token or one expert, which the CPU's kernels and the GPU's have in common.
#pragma once

#include <cmath>

#include "kernels/ops.hpp"

namespace vit {

inline constexpr Index kNoExpert = -1;

VIT_PORTABLE inline Index expert_of(const ExpertRoute& route) { return static_cast<Index>(route.ordinal) - 1; }

VIT_PORTABLE inline const ExpertRoute& route_of(const Routing& routing, Index pair) {
  return routing.routes.row<ExpertRoute>(0)[pair];
}

// The pair's expert, counted from the first that is held. It is the number of those if another rank holds it.
VIT_PORTABLE inline Index group_of(const Routing& routing, Index pair) {
  const Index expert = expert_of(route_of(routing, pair));
  return routing.experts.contains(expert) ? expert - routing.experts.begin : routing.experts.size();
}

VIT_PORTABLE inline Index sorted_rows(const Routing& routing) { return routing.offsets[routing.experts.size()]; }

// The logits decide, since two of them can have the same probability. Each search is for the best after the last one.
// With a NaN among them the experts are arbitrary, and their gates pass it on.
VIT_PORTABLE inline void run_row(const ChooseExperts& op, Index row) {
  float* scores = op.scores.row(row);
  auto* routes = op.routes.row<ExpertRoute>(row);
  const Index k = op.routes.cols / 2;
  for (Index j = 0, last = kNoExpert; j < k; ++j) {
    Index best = kNoExpert;
    for (Index e = 0; e < op.scores.cols; ++e) {
      const bool is_left = j == 0 || scores[e] < scores[last] || (scores[e] == scores[last] && e > last);
      if (is_left && (best == kNoExpert || scores[e] > scores[best])) best = e;
    }
    last = best == kNoExpert ? j : best;
    routes[j].ordinal = static_cast<float>(last + 1);
  }
  const float max = scores[expert_of(routes[0])];
  float all = 0;
  float chosen = 0;
  for (Index e = 0; e < op.scores.cols; ++e) all += scores[e] = std::exp(scores[e] - max);
  for (Index e = 0; e < op.scores.cols; ++e) scores[e] /= all;
  for (Index j = 0; j < k; ++j) chosen += routes[j].gate = scores[expert_of(routes[j])];
  const Index each = op.positions.cols;
  const bool is_padding = op.positions.given() && op.positions.row<std::int32_t>(row / each)[row % each] == kPadding;
  for (Index j = 0; j < k; ++j) {
    routes[j].gate /= op.normalises ? chosen : 1;
    if (is_padding || (j > 0 && std::isnan(all))) routes[j] = {};
  }
}

// The sum of shares x probabilities.
VIT_PORTABLE inline float expected_share(const ChooseExperts& chosen, const Tensor& shares, Index row) {
  float sum = 0;
  for (Index e = 0; e < chosen.scores.cols; ++e) sum += shares.row(0)[e] * chosen.scores.row(row)[e];
  return sum;
}

VIT_PORTABLE inline void run_row(const CountRoutes& op, Index row) {
  const auto* routes = op.chosen.routes.row<ExpertRoute>(row);
  float* counts = op.counts.row(row);
  for (Index e = 0; e < op.counts.cols; ++e) counts[e] = 0;
  if (expert_of(routes[0]) == kNoExpert) return;
  for (Index j = 0; j < op.chosen.routes.cols / 2 && expert_of(routes[j]) != kNoExpert; ++j)
    counts[expert_of(routes[j])] = 1;
  counts[op.counts.cols - 1] = expected_share(op.chosen, op.shares, row);
}

// The gates are a softmax: over the chosen logits if they are normalised, and otherwise over all.
VIT_PORTABLE inline void run_row(const ChooseExpertsBackward& op, Index row) {
  const auto* routes = op.chosen.routes.row<ExpertRoute>(row);
  const float* probabilities = op.chosen.scores.row(row);
  const float* d_log_gates = op.d_log_gates.row(row);
  float* d_logits = op.d_logits.row(row);
  Index k = 0;
  float total = 0;
  for (; k < op.d_log_gates.cols && expert_of(routes[k]) != kNoExpert; ++k) total += d_log_gates[k];
  const float balancing = k > 0 ? op.balancing * op.state->token_weight * op.state->loss_scale : 0;
  const float expected = expected_share(op.chosen, op.shares, row);
  for (Index e = 0; e < op.d_logits.cols; ++e)
    d_logits[e] =
        probabilities[e] * (balancing * (op.shares.row(0)[e] - expected) - (op.chosen.normalises ? 0 : total));
  for (Index j = 0; j < k; ++j)
    d_logits[expert_of(routes[j])] += d_log_gates[j] - (op.chosen.normalises ? routes[j].gate * total : 0);
}

// One expert's part of a grouped matmul.
struct ExpertMatMul {
  Tensor a;
  Tensor b;
  Tensor out;
};

VIT_PORTABLE inline ExpertMatMul matmul_of(const GroupedMatMul& op, Index group) {
  const auto rows = [](const Tensor& all, Index first, Index count) {
    return Tensor{all.row<std::byte>(first), all.dtype, count, all.cols, all.stride};
  };
  const auto sorted = [&](const Tensor& all) {
    return rows(all, op.routing.offsets[group], op.routing.offsets[group + 1] - op.routing.offsets[group]);
  };
  const auto weight = [&](const Tensor& stack) {
    const Index each = stack.rows / op.routing.experts.size();
    return rows(stack, group * each, each);
  };
  return {sorted(op.a), op.transpose_a ? sorted(op.b) : weight(op.b), op.transpose_a ? weight(op.out) : sorted(op.out)};
}

}  // namespace vit
