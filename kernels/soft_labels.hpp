// The loss of a mixed image, whose target is shared between two labels. They may be the same.
#pragma once

#include "kernels/formulas.hpp"

namespace vit {

constexpr float share_of(const Target& target, Index label) {
  return (label == target.label ? 1 - target.other_share : 0) + (label == target.other_label ? target.other_share : 0);
}

// For LogitSummary::at_label. The loss is linear in that, so it holds the labels' logits, each times its share.
// `logit` reads a column of the sample's row.
template <class Read>
VIT_PORTABLE inline float logit_at_labels(const Target& target, Range held, const Read& logit) {
  const float own = held.contains(target.label) ? logit(target.label - held.begin) : 0;
  const float other = held.contains(target.other_label) ? logit(target.other_label - held.begin) : 0;
  return target.other_share > 0 ? (1 - target.other_share) * own + target.other_share * other : own;
}

// What the gradient would be for the only label, and then what is missing from this one's target.
VIT_PORTABLE inline float gradient_at_share(const CrossEntropy& op, LogitSummary all, float logit, float share) {
  all.at_label = logit;
  return gradient_at_label(op, all) + (1 - op.smoothing) * (1 - share) * op.state->loss_weight;
}

}  // namespace vit
