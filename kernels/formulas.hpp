// The scalar arithmetic that the CPU's kernels and the GPU's have in common.
#pragma once

#include <cmath>
#include <limits>

#include "kernels/ops.hpp"

namespace vit {

inline constexpr float kNoScore = -std::numeric_limits<float>::infinity();

// What stochastic depth multiplies a row by.
VIT_PORTABLE inline float path_factor(const DropoutAdd& op, Index row) {
  const Dropout& path = op.drop_path;
  const Index sample = op.offset.first_sample + row / op.offset.tokens.size();
  const RandomWords words = path.random.draw(path.state->step, sample / 8);
  const auto place = static_cast<unsigned>(sample % 8);
  // An index that is only known at run time would move the words out of a GPU's registers.
  const std::uint32_t word = place < 4 ? (place < 2 ? words[0] : words[1]) : (place < 6 ? words[2] : words[3]);
  return static_cast<int>(word >> 16 * (place % 2) & 0xFFFFU) < path.threshold() ? 0 : 1 / (1 - path.probability);
}

VIT_PORTABLE inline float factor_of(const Multiply& op) {
  return op.norm == nullptr ? op.factor
                            : op.factor / std::max(std::sqrt(static_cast<float>(op.norm->grad_squares)), 1e-7F);
}

struct Moments {
  float count = 0;
  float mean = 0;
  float squares = 0;  // of distances from the mean
};
static_assert(sizeof(Moments) == kMomentCols * sizeof(float));

// Chan's pairwise update, which never subtracts one large sum from another.
VIT_PORTABLE inline Moments merge_moments(const Tensor& parts, Index row, Index rows) {
  Moments all;
  for (Index r = row; r < parts.rows; r += rows) {
    const Moments part = *parts.row<Moments>(r);
    if (part.count == 0) continue;
    const float weight = part.count / (all.count + part.count);
    const float gap = part.mean - all.mean;
    all = {all.count + part.count, all.mean + gap * weight,
           all.squares + part.squares + gap * gap * all.count * weight};
  }
  return all;
}

// RMSNorm is LayerNorm with the moments taken about zero instead of about the mean.
constexpr Moments moments_for(NormKind kind, const Moments& moments) {
  if (kind == NormKind::layer) return moments;
  return {moments.count, 0, moments.squares + moments.count * moments.mean * moments.mean};
}

constexpr LogitSummary no_logits() { return {.max = kNoScore, .best = -1}; }

VIT_PORTABLE inline LogitSummary merge_summaries(const Tensor& parts, Index row, Index rows) {
  LogitSummary all = no_logits();
  for (Index r = row; r < parts.rows; r += rows) {
    const LogitSummary part = *parts.row<LogitSummary>(r);
    if (part.best < 0) continue;
    const LogitSummary high = part.max > all.max ? part : all;
    const LogitSummary low = part.max > all.max ? all : part;
    all = {.max = high.max,
           .best = high.best,
           .rest = high.rest + (1 + low.rest) * std::exp(low.max - high.max),
           .sum = all.sum + part.sum,
           .at_label = all.at_label + part.at_label};
  }
  return all;
}

// The target puts 1 - smoothing on the label, and spreads the rest over all classes.
constexpr float spread_of(const CrossEntropy& op) { return op.smoothing / static_cast<float>(op.all_classes); }

VIT_PORTABLE inline double loss_of(const CrossEntropy& op, const LogitSummary& all) {
  const double at_target = (1.0 - op.smoothing) * all.at_label + double{spread_of(op)} * all.sum;
  return std::log1p(double{all.rest}) + (all.max - at_target);
}

// Worked out from 1 - probability, so that a confident sample keeps its small gradient.
VIT_PORTABLE inline float gradient_at_label(const CrossEntropy& op, const LogitSummary& all) {
  const double miss = (all.rest - std::expm1(double{all.at_label} - all.max)) / (1 + all.rest);
  return static_cast<float>(op.smoothing - spread_of(op) - miss) * op.state->loss_weight;
}

// Of attention over two sets of keys.
struct MergedScores {
  float log_sum_exp;
  float share;  // of the second set
};

VIT_PORTABLE inline MergedScores merge_scores(float first, float second) {
  if (second == kNoScore) return {first, 0};  // if `first` is that too, their difference would be NaN
  return {std::max(first, second) + std::log1p(std::exp(-std::abs(first - second))),
          1 / (1 + std::exp(first - second))};
}

// Unscales and clips. It is NaN when the gradient's norm is not finite.
VIT_PORTABLE inline float gradient_factor(const Update& op) {
  const double unscale = 1.0 / op.state->loss_scale;
  const double norm = std::sqrt(op.totals->grad_squares) * unscale;
  if (!std::isfinite(norm)) return std::numeric_limits<float>::quiet_NaN();
  if (!op.is_gradient) return 1;
  return static_cast<float>(unscale * (op.max_norm > 0 ? std::min(1.0, op.max_norm / (norm + 1e-6)) : 1.0));
}

VIT_PORTABLE inline float lr_of(const Update& op) { return op.state->lr * op.lr_factor; }

// How far the EMA moves towards the new weight. As in Adam, the division makes up for starting from zero.
VIT_PORTABLE inline float ema_rate(const Update& op) {
  if (!op.ema.given()) return 0;
  const double decay = op.ema_decay;
  return static_cast<float>((1 - decay) / (1 - std::pow(decay, static_cast<double>(op.state->step))));
}

struct AdamRates {
  float step_size;
  float unbias;  // of the root of the mean square
  float mean;
  float square;
  float decay;
};

VIT_PORTABLE inline AdamRates rates_of(const AdamW& op) {
  const float lr = lr_of(op.update);
  const auto step = static_cast<double>(op.update.state->step);
  return {.step_size = static_cast<float>(lr / (1 - std::pow(op.beta1, step))),
          .unbias = static_cast<float>(1 / std::sqrt(1 - std::pow(op.beta2, step))),
          .mean = static_cast<float>(1 - op.beta1),
          .square = static_cast<float>(1 - op.beta2),
          .decay = lr * op.update.weight_decay};
}

// The row of a table that token `number` of a lookup reads, or kNoEntry if another rank holds it.
inline constexpr Index kNoEntry = -1;
VIT_PORTABLE inline Index entry_of(const Tensor& tokens, Index number, Range held, Index padding_token = -1) {
  const auto each = static_cast<unsigned>(tokens.cols);
  const Index token =
      tokens.row<std::int32_t>(static_cast<unsigned>(number) / each)[static_cast<unsigned>(number) % each];
  return held.contains(token) && token != padding_token ? token - held.begin : +kNoEntry;
}

VIT_PORTABLE inline Index entry_of(const Lookup& op, Index row) {
  return entry_of(op.tokens, row, {op.first_token, op.first_token + op.table.rows});
}

VIT_PORTABLE inline Index entry_of(const LookupBackward& op, Index row) {
  return entry_of(op.tokens, row, {op.first_token, op.first_token + op.d_table.rows}, op.padding_token);
}

// One head of a row, as a vector. `head` counts through the query heads of a key head, K and V.
VIT_PORTABLE inline Tensor head_of(const Rope& op, const Qkv& all, Index row, Index key_head, Index head) {
  const auto in = [&](const HeadView& view, Index place) {
    const Tensor& tensor = view.tensor;
    const Index col = key_head * view.stride + view.offset + place * op.angles.cols;
    return Tensor{tensor.row<std::byte>(row) + col * size_of(tensor.dtype), tensor.dtype, 1, op.angles.cols};
  };
  return head < op.group ? in(all.q, head) : head == op.group ? in(all.k, 0) : in(all.v, 0);
}

// Of the cropped and flipped image. Outside the stored one, a byte is zero.
VIT_PORTABLE inline int image_byte(const ExtractPatches& op, const Crop& crop, Index channel, Index y, Index x) {
  const Index size = op.image_size;
  const Range inside{0, size};
  const Index from_y = y + crop.shift_y;
  const Index from_x = (crop.flip != 0 ? size - 1 - x : x) + crop.shift_x;
  if (!inside.contains(from_y) || !inside.contains(from_x)) return 0;
  return op.images.row<std::uint8_t>(crop.image)[(channel * size + from_y) * size + from_x];
}

}  // namespace vit
