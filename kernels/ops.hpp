// Everything that a backend can be asked to do, as plain values.
//
// Gradients of parameters accumulate, and other outputs are overwritten unless a field says otherwise. Any operand
// may be empty or strided. Operands marked f32 are always that; the others are f32, bf16 or f16. Sums are in f32.
#pragma once

#include <array>
#include <cstdint>
#include <variant>

#include "kernels/random.hpp"
#include "kernels/tensor.hpp"

namespace vit {

// What changes from step to step. It lives in the backend's memory, so that every step issues the same operations.
struct StepState {
  std::uint32_t step = 0;  // counted from 1
  float lr = 0;
  float loss_weight = 0;  // of one sample: loss_scale / the global batch size
  float loss_scale = 1;   // gradients are this many times too large, until the optimizer takes them
};

// What a step or an evaluation adds up, in the backend's memory.
struct Totals {
  double samples = 0;
  double loss = 0;
  double correct = 0;
  double grad_squares = 0;
};

// One sample of a batch, in the backend's memory.
struct Sample {
  std::int32_t label = 0;
  std::int32_t image = 0;    // its row among the images
  std::int32_t shift_x = 0;  // of the crop window, in pixels
  std::int32_t shift_y = 0;
  std::int32_t flip = 0;
  std::int32_t other_label = 0;  // of the image that was mixed in,
  float other_share = 0;         // and its share of the target
};

// Element i of the global tensor is dropped when its 16-bit draw is below `threshold()`. That draw is half i % 2,
// low half first, of word i / 2 % 4 of `random.draw(step, i / 8)`. The others are scaled by 1 / (1 - probability).
struct Dropout {
  float probability = 0;
  RandomStream random;
  const StepState* state = nullptr;

  constexpr bool active() const { return probability > 0; }
  constexpr std::int32_t threshold() const { return static_cast<std::int32_t>(probability * 65536.0F); }
};

// Where an activation lies in the global [samples, all_tokens, all_features].
struct Window {
  Index first_sample = 0;
  Range tokens;
  Index all_tokens = 0;
  Index first_feature = 0;
  Index all_features = 0;

  constexpr Index row_start(Index row) const {
    const Index token = (first_sample + row / tokens.size()) * all_tokens + tokens.begin + row % tokens.size();
    return token * all_features + first_feature;
  }
};

// ---- Moving data

struct Upload {
  const void* from;
  Tensor to;  // dense, of any type
};

// The only operation that waits for those before it.
struct Download {
  Tensor from;  // dense, of any type
  void* to;
};

struct Zero {
  Tensor to;  // of any type
};

// to = dropout(from) + plus. Either input may be `to` itself.
struct Copy {
  Tensor from;
  Tensor to;
  Tensor plus;  // optional
  Dropout dropout;
  Window window;      // only for the two dropouts
  Dropout drop_path;  // a further one on `from`, whose elements are whole samples

  Copy reading(const Tensor& source) const { return {source, to, plus, dropout, window, drop_path}; }
};

// Crops, flips and normalises images, and cuts them into patches. Token 0 is a blank patch.
struct ExtractPatches {
  Tensor images;  // u8 [images, 3 x image_size x image_size]
  const Sample* samples;
  Index image_size;
  Index patch_size;
  std::array<float, 3> mean;
  std::array<float, 3> std;
  Range tokens;
  Index first_feature;  // of [channel, y, x]
  Tensor patches;       // [samples x tokens, features]
};

// ---- Activation

enum class GeluForm : std::uint8_t { erf, tanh };

// y = GELU(x). Afterwards x holds what GeluBackward needs, which the backend chooses: the CPU spares itself a second
// exponential by keeping the derivative there, and a GPU spares itself a write by keeping x.
struct Gelu {
  GeluForm form;
  Tensor x;
  Tensor y;
};

// Turns the gradient of y into that of x, in place.
struct GeluBackward {
  GeluForm form;
  Tensor saved;  // what Gelu left in x
  Tensor grad;
};

// ---- Matmuls

// An element-wise operation on a matmul's result, which a backend can apply before the result reaches memory. The
// operand that stands for the result is left out: Gelu::x, GeluBackward::grad or Copy::from.
using Epilogue = std::variant<std::monostate, Gelu, GeluBackward, Copy>;

// Calls `run` with the epilogue as an operation of its own on `result`, if there is one.
template <class Run>
void run_epilogue(const Epilogue& epilogue, const Tensor& result, const Run& run) {
  if (const auto* gelu = std::get_if<Gelu>(&epilogue)) run(Gelu{gelu->form, result, gelu->y});
  if (const auto* backward = std::get_if<GeluBackward>(&epilogue))
    run(GeluBackward{backward->form, backward->saved, result});
  if (const auto* copy = std::get_if<Copy>(&epilogue)) run(copy->reading(result));
}

// out = a b + bias, where a and b are of one type, and out is of that type or f32.
struct MatMul {
  Tensor a;
  Tensor b;
  Tensor out;
  Tensor bias;  // optional, f32
  bool transpose_a = false;
  bool transpose_b = false;
  bool accumulate = false;   // adds to `out`, which is then f32
  bool b_is_weight = false;  // b keeps its values until the next WeightsChanged, so a packed copy may be kept
  // Optional, f32, and only where a alone is transposed: += the sum of the rows of b. So a weight's gradient gives
  // the bias's too.
  Tensor b_sums;
  Epilogue epilogue;  // never where a is transposed. After a Copy, `out` holds nothing of use
};

struct WeightsChanged {};

// sums += the sum of the rows of x.
struct ColumnSum {
  Tensor x;
  Tensor sums;  // f32
};

// ---- Convolution and pooling. Images are dense [samples x positions, channels], and positions are row-major.

// A window that slides over up to three spatial dimensions. Those that are not used come first, with size 1.
struct Sliding {
  using Sizes = std::array<Index, 3>;

  Sizes input{1, 1, 1};
  Sizes kernel{1, 1, 1};
  Sizes stride{1, 1, 1};
  Sizes padding{};  // on both sides

  constexpr Index output(std::size_t dim) const {
    return (input[dim] + 2 * padding[dim] - kernel[dim]) / stride[dim] + 1;
  }
  constexpr Index inputs() const { return input[0] * input[1] * input[2]; }
  constexpr Index outputs() const { return output(0) * output(1) * output(2); }
  constexpr Index taps() const { return kernel[0] * kernel[1] * kernel[2]; }

  constexpr auto operator<=>(const Sliding&) const = default;
};

// y = x * w, with zeros around x, or one of that convolution's gradients. The tensors are dense and f32.
struct Convolve {
  // The operand that is written. For a gradient, `y` holds dY; dX overwrites `x`, and dW is added to `w`.
  enum class Result : std::uint8_t { y, dx, dw };

  Result result;
  Sliding window;
  Tensor x;              // [samples x inputs, in]
  Tensor w;              // [in x taps, out]
  Tensor y;              // [samples x outputs, out]
  Tensor bias;           // optional, and only for y
  bool rounded = false;  // the operands hold 16-bit values, so that TF32 loses nothing
};

inline constexpr int kNoWinner = 255;

// y = the largest of zero and the x in each window, which has fewer than kNoWinner taps.
struct ReluPool {
  Sliding window;
  Tensor x;        // f32
  Tensor y;        // f32
  Tensor winners;  // u8, shaped as y: the first tap that reaches y, or kNoWinner if no x is above zero
};

struct ReluPoolBackward {
  Sliding window;
  Tensor dy;  // f32
  Tensor winners;
  Tensor dx;  // f32
};

// ---- LayerNorm. When a row's features are split, each part is summarised first.

inline constexpr Index kMomentCols = 3;  // count, mean, and the sum of squared distances from that mean

struct RowMoments {
  Tensor x;
  Tensor moments;  // f32 [rows, kMomentCols]
};

struct LayerNorm {
  Tensor x;
  Tensor moments;  // f32 [parts x rows, kMomentCols]; left out when x has whole rows
  Tensor gain;     // f32
  Tensor bias;     // f32
  float eps;
  Tensor unit;     // x with zero mean and unit variance
  Tensor inv_std;  // f32 [rows, 1]
  Tensor y;
};

struct LayerNormSums {
  Tensor dy;
  Tensor unit;
  Tensor gain;  // f32
  Tensor sums;  // f32 [rows, 2]: of dy x gain, and of dy x gain x unit
};

struct LayerNormBackward {
  Tensor dy;
  Tensor unit;
  Tensor inv_std;  // f32
  Tensor gain;     // f32
  Tensor sums;     // f32, added up over the parts; left out when dy has whole rows
  Index all_features;
  Tensor dx;      // f32; accumulates, because it is the residual stream's gradient
  Tensor d_gain;  // f32
  Tensor d_bias;  // f32
  Copy branch;    // optional, without `from`: reads the new dx, and gives the gradient of the branch before this norm
};

// ---- Attention

// Global ranges, which key the dropout mask over [samples, all_heads, all_tokens, all_tokens].
struct AttentionShape {
  Range samples;
  Range heads;
  Range queries;  // without queries or without keys, nothing is written
  Range keys;
  Index all_heads;
  Index all_tokens;
  Index head_dim;
};

// Q is read from `queries`, and K and V from `keys`. Their columns are [head, q/k/v, dim], with or without the parts
// that are not read, so they may be one tensor.
struct Attention {
  AttentionShape shape;
  Dropout dropout;
  Tensor queries;      // [samples x queries, heads x (3 or 1) x dim]
  Tensor keys;         // [samples x keys, heads x (3 or 2) x dim]
  Tensor out;          // [samples x queries, heads x dim]
  Tensor log_sum_exp;  // f32 [samples x heads, queries]
};

// Folds the result over some further keys into the result so far. All but `more_out` are f32.
struct MergeAttention {
  Index head_dim;
  Tensor more_out;
  Tensor more_log_sum_exp;
  Tensor out;
  Tensor log_sum_exp;
};

// Writes the Q columns of d_queries, and the K and V columns of d_keys. With `out` and `log_sum_exp` merged over all
// keys, it gives these keys' term of the whole gradient.
struct AttentionBackward {
  Attention forward;
  Tensor d_out;
  Tensor d_queries;
  Tensor d_keys;
};

// ---- Cross-entropy over classes that may be split

struct LogitSummary {
  float max;
  float best;  // the first class that reaches `max`
  float rest;  // the sum of exp(logit - max) over the other classes. With the best one's 1 in it, it would round away
  float sum;
  float at_label;  // the labels' logits that this part holds, each times its share
};
inline constexpr Index kSummaryCols = sizeof(LogitSummary) / sizeof(float);

struct SummariseLogits {
  Tensor logits;  // f32 [samples, classes]
  const Sample* samples;
  Index first_class;
  Tensor summaries;  // f32 [samples, kSummaryCols]
};

struct CrossEntropy {
  Tensor logits;  // f32
  const Sample* samples;
  Index first_class;
  Index all_classes;
  Tensor summaries;  // f32 [parts x samples, kSummaryCols], in the order of the classes
  float smoothing;
  const StepState* state;
  Totals* totals;  // optional
  Tensor d_logits;
};

// ---- Optimizers, on vectors

// totals->grad_squares += the sum of squares.
struct SumSquares {
  Tensor grad;  // f32
  Totals* totals;
};

// Both optimizers unscale the gradient, clip it by the norm in `totals`, and leave it zero for the next step.
// If that norm is not finite, they change nothing else.
struct Update {
  Tensor weight;   // f32
  Tensor grad;     // f32
  Tensor rounded;  // optional: receives the new weight in the compute type
  float weight_decay;
  float max_norm;  // 0 for no clipping
  const StepState* state;
  const Totals* totals;
  Tensor average;  // optional, f32: moves towards the new weight
  float average_decay = 0;
};

struct AdamW {
  Update update;
  Tensor mean;    // f32
  Tensor square;  // f32
  double beta1;
  double beta2;
  float eps;
};

struct Sgd {
  Update update;
  Tensor velocity;  // f32; left out without momentum
  float momentum;
};

using Op =
    std::variant<Upload, Download, Zero, Copy, ExtractPatches, MatMul, WeightsChanged, ColumnSum, Convolve, ReluPool,
                 ReluPoolBackward, Gelu, GeluBackward, RowMoments, LayerNorm, LayerNormSums, LayerNormBackward,
                 Attention, MergeAttention, AttentionBackward, SummariseLogits, CrossEntropy, SumSquares, AdamW, Sgd>;

}  // namespace vit
