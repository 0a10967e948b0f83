// Softmax cross-entropy over a range of the classes.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/cross_entropy.cpp"
#include <hwy/foreach_target.h>  // compiles the rest of this file once for each instruction set

#include <cmath>

#include "kernels/cpu/simd-inl.hpp"
#include "kernels/soft_labels.hpp"

HWY_BEFORE_NAMESPACE();
namespace vit::cpu::HWY_NAMESPACE {
namespace {

// The first of the largest among at least one. With a NaN among them it may be any.
const float* find_largest(const float* logits, Index count) {
  const Wide d;
  Vec even = hn::Set(d, logits[0]);
  Vec odd = even;
  Index i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    even = hn::Max(even, hn::LoadU(d, logits + i));
    odd = hn::Max(odd, hn::LoadU(d, logits + i + kLanes));
  }
  float largest = hn::GetLane(hn::MaxOfLanes(d, hn::Max(even, odd)));
  for (; i < count; ++i) largest = std::max(largest, logits[i]);
  i = 0;
  while (i + kLanes < count && hn::AllFalse(d, hn::LoadU(d, logits + i) == hn::Set(d, largest))) i += kLanes;
  return std::find(logits + i, logits + count - 1, largest);
}

// The sum of exp(logit - max). One f32 sum along a whole vocabulary would round its many small terms away, so short
// pieces are added up in double precision.
double sum_of_exponentials(const float* logits, Index count, float max) {
  constexpr Index kPiece = 64 * kLanes;
  double sum = 0;
  for (Index first = 0; first < count; first += kPiece) {
    sum += sum_lanes(std::min(kPiece, count - first), [&](auto d, Index i) HWY_ATTR {
      return exp(d, hn::LoadU(d, logits + first + i) - hn::Set(d, max));
    });
  }
  return sum;
}

void summarise_logits(const SummariseLogits& op, Range rows) {
  const Range classes{op.first_class, op.first_class + op.logits.cols};
  for (Index r = rows.begin; r < rows.end; ++r) {
    LogitSummary& summary = *op.summaries.row<LogitSummary>(r) = no_logits();
    if (classes.empty()) continue;
    const float* logits = op.logits.row(r);
    const float* best = find_largest(logits, classes.size());
    const Index before = best - logits;
    summary.max = *best;
    summary.best = static_cast<float>(classes.begin + before);
    summary.rest = static_cast<float>(sum_of_exponentials(logits, before, *best) +
                                      sum_of_exponentials(best + 1, classes.size() - before - 1, *best));
    summary.sum = sum_lanes(classes.size(), [&](auto d, Index i) HWY_ATTR { return hn::LoadU(d, logits + i); });
    summary.at_label = logit_at_labels(op.targets[r], classes, [&](Index col) { return logits[col]; });
  }
}

void gradient_of_row(const CrossEntropy& op, Index r) {
  const Target& target = op.targets[r];
  const Row d_logits(op.d_logits, r);
  if (target.label == kNoLabel)
    return for_lanes(op.logits.cols, [&](auto d, Index i) HWY_ATTR { d_logits.store(d, i, hn::Zero(d)); });

  const LogitSummary all = merge_summaries(op.summaries, r, op.logits.rows);
  const float* logits = op.logits.row(r);
  const Range held{op.first_class, op.first_class + op.logits.cols};
  const auto with_logit = [&](Index label) {
    return std::pair{label, held.contains(label) ? logits[label - held.begin] : 0};
  };
  const std::array labels{with_logit(target.label), with_logit(target.other_label)};  // before d_logits overwrites them
  const float spread = spread_of(op);
  const float weight = op.state->loss_weight * target.weight;
  for_lanes(held.size(), [&, max = all.max, total = 1 + all.rest](auto d, Index i) HWY_ATTR {
    const auto probability = exp(d, hn::LoadU(d, logits + i) - hn::Set(d, max)) / hn::Set(d, total);
    d_logits.store(d, i, (probability - hn::Set(d, spread)) * hn::Set(d, weight));
  });
  for (const auto& [label, logit] : labels) {
    const float share = share_of(target, label);
    if (share == 0 || !held.contains(label)) continue;
    d_logits.store(Single{}, label - held.begin,
                   hn::Set(Single{}, target.weight * gradient_at_share(op, all, logit, share)));
  }
}

void cross_entropy(const CrossEntropy& op, Range rows) {
  for (Index r = rows.begin; r < rows.end; ++r) {
    if (op.summarises) HWY_NAMESPACE::summarise_logits(op.summary(), {r, r + 1});
    if (op.d_logits.given()) gradient_of_row(op, r);
  }
}

void add_to_totals(const CrossEntropy& op) {
  for (Index r = 0; r < op.logits.rows; ++r) {
    const Index label = op.targets[r].label;
    if (label == kNoLabel) continue;
    const LogitSummary all = merge_summaries(op.summaries, r, op.logits.rows);
    if (op.predictions != nullptr) op.predictions[r] = all.best;
    op.totals->targets += 1;
    op.totals->loss += op.targets[r].weight * loss_of(op, all);
    op.totals->correct += static_cast<Index>(all.best) == label ? 1 : 0;
  }
}

}  // namespace
}  // namespace vit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vit::cpu {

HWY_EXPORT(summarise_logits);
HWY_EXPORT(cross_entropy);
HWY_EXPORT(add_to_totals);

void summarise_logits(const SummariseLogits& op, Range rows) { HWY_DYNAMIC_DISPATCH(summarise_logits)(op, rows); }
void cross_entropy(const CrossEntropy& op, Range rows) { HWY_DYNAMIC_DISPATCH(cross_entropy)(op, rows); }
void add_to_totals(const CrossEntropy& op) { HWY_DYNAMIC_DISPATCH(add_to_totals)(op); }

}  // namespace vit::cpu
#endif
