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
  float loss_weight = 0;   // of one target: loss_scale / the number of targets in the global batch
  float loss_scale = 1;    // gradients are this many times too large, until the optimizer takes them
  float token_weight = 0;  // 1 / the number of tokens in the global batch, without padding
};

// What a step or an evaluation adds up, in the backend's memory.
struct Totals {
  double targets = 0;
  double loss = 0;
  double correct = 0;
  double grad_squares = 0;
};

inline constexpr std::int32_t kNoLabel = -1;  // a row with this label has no loss and no gradient, and is not counted

// What one row of the logits should predict, in the backend's memory.
struct Target {
  std::int32_t label = 0;
  std::int32_t other_label = 0;  // of the image that mixup or CutMix has mixed in
  float other_share = 0;         // that label's share of the target
  float weight = 1;              // multiplies the row's loss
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
struct GlobalOffset {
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

// Converts between the types of floats too.
struct Copy {
  Tensor from;
  Tensor to;
};

// to = dropout(from) + plus. Either input may be `to` itself.
struct DropoutAdd {
  Tensor from;
  Tensor to;
  Tensor plus;  // optional
  Dropout dropout;
  GlobalOffset offset;  // only for the two dropouts
  Dropout drop_path;    // a further one on `from`, whose elements are whole samples

  DropoutAdd reading(const Tensor& source) const { return {source, to, plus, dropout, offset, drop_path}; }
};

// to = factor x a x b, element by element. Either input may be `to` itself.
struct Multiply {
  Tensor a;
  Tensor b;  // optional
  Tensor to;
  float factor = 1;
  const Totals* norm =
      nullptr;  // optional: also divides by the root of its `grad_squares`, or by 1e-7 if that is larger
};

// How one sample is cut from the images, in the backend's memory.
struct Crop {
  std::int32_t image = 0;
  std::int32_t shift_x = 0;  // of the window, in pixels
  std::int32_t shift_y = 0;
  std::int32_t flip = 0;
};

// Crops, flips and normalises images, and cuts them into patches. Patches are numbered row by row,
// and a negative number gives zeros.
struct ExtractPatches {
  Tensor images;  // u8 [images, 3 x image_size x image_size]
  const Crop* crops;
  Index image_size;
  Index patch_size;
  std::array<float, 3> mean;
  std::array<float, 3> std;
  Range numbers;        // of the patches
  Index first_feature;  // of [channel, y, x]
  Tensor patches;       // [samples x numbers, features]
};

// The table may hold only some of the tokens. Row r of y becomes the row of token r, or zeros if the table lacks it.
struct Lookup {
  Tensor table;   // [tokens, features]
  Tensor tokens;  // i32, counted along its rows
  Index first_token;
  Tensor y;  // [rows, features]
};

// Adds row r of dy to the row of token r. The order of the additions is fixed, so the bits repeat.
struct LookupBackward {
  Tensor dy;
  Tensor tokens;
  Index first_token;
  Tensor d_table;            // f32
  Index padding_token = -1;  // gets no gradient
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

// y = SiLU(gate) x up. The columns of x alternate between gate and up, so y has half as many.
struct SwiGlu {
  Tensor x;
  Tensor y;
};

struct SwiGluBackward {
  Tensor x;
  Tensor dy;
  Tensor dx;  // may be x itself
};

// ---- Matmuls

// An element-wise operation on a matmul's result, which a backend can apply before the result reaches memory. The
// operand that stands for the result is left out: Gelu::x, GeluBackward::grad or DropoutAdd::from.
using Epilogue = std::variant<std::monostate, Gelu, GeluBackward, DropoutAdd>;

// Calls `run` with the epilogue as an operation of its own on `result`, if there is one.
template <class Run>
void run_epilogue(const Epilogue& epilogue, const Tensor& result, const Run& run) {
  if (const auto* gelu = std::get_if<Gelu>(&epilogue)) run(Gelu{gelu->form, result, gelu->y});
  if (const auto* backward = std::get_if<GeluBackward>(&epilogue))
    run(GeluBackward{backward->form, backward->saved, result});
  if (const auto* copy = std::get_if<DropoutAdd>(&epilogue)) run(copy->reading(result));
}

// out = a b + bias, where a and b are of one type, and out is of that type or f32.
struct MatMul {
  Tensor a;
  Tensor b;
  Tensor out;
  Tensor bias;  // optional, f32
  bool transpose_a = false;
  bool transpose_b = false;
  bool accumulate = false;   // adds to `out`
  bool b_is_weight = false;  // b keeps its values until the next WeightsChanged, so a packed copy may be kept
  // Optional, f32, and only where a alone is transposed: += the sum of the rows of b. So a weight's gradient gives
  // the bias's too.
  Tensor b_sums;
  Epilogue epilogue;  // never where a is transposed. After a DropoutAdd, `out` holds nothing of use

  // A backend may use these two to save a pass.
  Tensor rounded_bias;           // optional: the bias in the type of a and b
  bool b_sums_are_zero = false;  // so that they may be overwritten
};

struct WeightsChanged {};

// sums += the sum of the rows of x.
struct ColumnSum {
  Tensor x;
  Tensor sums;  // f32
};

// ---- Convolution and pooling. Images are dense [samples x positions, channels], and positions are row-major.

// A window that slides over up to three spatial dimensions. Those that are not used come first, with size 1.
struct ConvGeometry {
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

  constexpr auto operator<=>(const ConvGeometry&) const = default;
};

// y = x * w, with zeros around x, or one of that convolution's gradients. Tensors are dense. The result is f32, but a
// GPU also writes y and dX in 16 bits, and rounds any result to the operands' type on its way.
struct Convolve {
  // The operand that is written. For a gradient, `y` holds dY; dX overwrites `x`, and dW is added to `w`.
  enum class Result : std::uint8_t { y, dx, dw };

  Result result;
  ConvGeometry window;
  Tensor x;     // [samples x inputs, in]
  Tensor w;     // [in x taps, out]
  Tensor y;     // [samples x outputs, out]
  Tensor bias;  // optional, and only for y
};

inline constexpr int kNoWinner = 255;

// y = the largest of zero and the x in each window, which has fewer than kNoWinner taps. A CPU pools only f32.
struct ReluPool {
  ConvGeometry window;
  Tensor x;
  Tensor y;
  Tensor winners;  // u8, shaped as y: the first tap that reaches y, or kNoWinner if no x is above zero
};

struct ReluPoolBackward {
  ConvGeometry window;
  Tensor dy;
  Tensor winners;
  Tensor dx;
};

// ---- LayerNorm and RMSNorm. When a row's features are split, each part is summarised first.

// RMSNorm divides a row by the root of its mean square plus eps, and does not subtract its mean.
enum class NormKind : std::uint8_t { layer, rms };

inline constexpr Index kMomentCols = 3;  // count, mean, and the sum of squared distances from that mean

struct RowMoments {
  Tensor x;
  Tensor moments;  // f32 [rows, kMomentCols]
};

struct LayerNorm {
  Tensor x;
  Tensor moments;  // f32 [parts x rows, kMomentCols]; left out when x has whole rows
  Tensor gain;     // f32
  Tensor bias;     // optional, f32
  float eps;
  Tensor x_hat;    // the normalised x, before gain and bias
  Tensor inv_std;  // f32 [rows, 1]
  Tensor y;
  NormKind kind = NormKind::layer;
};

struct LayerNormSums {
  Tensor dy;
  Tensor x_hat;
  Tensor gain;  // f32
  Tensor sums;  // f32 [rows, 2]: of dy x gain, and of dy x gain x x_hat
};

struct LayerNormBackward {
  Tensor dy;
  Tensor x_hat;
  Tensor inv_std;  // f32
  Tensor gain;     // f32
  Tensor sums;     // f32, added up over the parts; left out when dy has whole rows
  Index all_features;
  Tensor dx;      // f32; accumulates, because it is the residual stream's gradient
  Tensor d_gain;  // optional, f32
  Tensor d_bias;  // optional, f32
  DropoutAdd
      branch;  // optional, without `from`: reads the new dx, and gives the gradient of the branch before this norm
  NormKind kind = NormKind::layer;
};

// ---- Attention

inline constexpr std::int32_t kPadding = -1;  // in place of a token's position

// Where the documents in each sample begin. A query sees no key of an earlier document, and padding sees only itself.
struct Documents {
  const std::int32_t* positions = nullptr;  // optional, [samples, all tokens]: of each token within its document
  Index first_sample = 0;
};

// The ranges are global. They key the dropout mask, which covers [samples, all_heads x group, all_tokens, all_tokens].
struct AttentionShape {
  Range samples;
  Range heads;    // key heads. Key head h serves `group` query heads, from h x group on
  Range queries;  // without queries or without keys, nothing is written
  Range keys;
  Index all_heads;  // key heads
  Index all_tokens;
  Index head_dim;
  Index group = 1;
  bool causal = false;  // a query sees no key of a later position. The next two need this
  Index window = 0;     // if set, a query sees itself and at most window - 1 keys before it
  Documents documents;

  constexpr Index query_heads() const { return heads.size() * group; }
};

// Q, K or V within a tensor that may hold the others too. Each key head has `stride` columns of the tensor, and this
// operand starts `offset` columns into them: `group` heads side by side for Q, and one head for K or V.
struct HeadView {
  Tensor tensor;  // [samples x tokens, key heads x stride]
  Index offset = 0;
  Index stride = 0;

  constexpr Index key_heads() const { return tensor.cols == 0 ? 0 : tensor.cols / stride; }
};

struct Qkv {
  HeadView q;
  HeadView k;
  HeadView v;
};

// Rotary position embedding: turns the heads of Q and K, and copies those of V. Elements i and i + head_dim / 2 of a
// head form a pair.
struct Rope {
  Qkv from;
  Qkv to;                // may be `from` itself
  Index group;           // query heads for each key head
  Tensor angles;         // f32 [tokens, head_dim]: each pair's cosine, then each pair's sine. Row r uses r % tokens
  bool inverse = false;  // turns the other way, which is the gradient

  // For each key head: its query heads, K, and V unless that is in its place already.
  constexpr Index heads() const { return group + (from.v.tensor.data == to.v.tensor.data ? 1 : 2); }
};

// A query that sees none of the keys gets a finite result, and a log_sum_exp so low that merging gives it no share.
struct Attention {
  AttentionShape shape;
  Dropout dropout;
  Qkv qkv;
  Tensor out;          // [samples x queries, query heads x dim]
  Tensor log_sum_exp;  // f32 [samples x query heads, queries]
};

// Folds the result over some further keys into the result so far. All but `more_out` are f32.
struct MergeAttention {
  Index head_dim;
  Tensor more_out;
  Tensor more_log_sum_exp;
  Tensor out;
  Tensor log_sum_exp;
};

// Overwrites the three views of d_qkv. With `out` and `log_sum_exp` merged over all keys, it gives these keys' term of
// the whole gradient.
struct AttentionBackward {
  Attention forward;
  Tensor d_out;
  Qkv d_qkv;
};

// ---- Mixtures of experts. A token and one of its k experts are a pair. Pairs are numbered token by token.

// One of a token's experts. Zeros stand for none. A tensor of routes is f32 [tokens, 2k].
struct ExpertRoute {
  float ordinal;  // the expert's number plus one
  float gate;     // which multiplies the expert's output
};

// The softmax of the router's logits, and each token's k likeliest experts. Of two equal ones, the lower is first.
struct ChooseExperts {
  Tensor scores;     // f32 [tokens, experts]: logits, which become probabilities
  Tensor positions;  // optional, i32, counted along its rows. Padding chooses no expert
  Tensor routes;
  bool normalises;  // the gates, so that they add up to one
};

// Each row of `counts` gets a one for each of its token's experts, and last the sum of shares x probabilities.
struct CountRoutes {
  ChooseExperts chosen;
  Tensor shares;  // f32, one for each expert
  Tensor counts;  // f32 [tokens, experts + 1]
};

// The loss includes `balancing` times the mean over the tokens of that sum.
struct ChooseExpertsBackward {
  ChooseExperts chosen;
  Tensor d_log_gates;  // f32 [tokens, k]: each gate times its gradient
  Tensor shares;
  float balancing;
  const StepState* state;
  Tensor d_logits;  // f32
};

// The pairs whose experts a rank holds, sorted by expert and then by token. A sorted tensor has a row for each. It has
// room for the worst routing, and the rows past the last pair are neither read nor written.
struct Routing {
  Tensor routes;
  Range experts;
  std::int32_t* offsets;  // each expert's first sorted row, and then the end
  std::int32_t* pairs;    // for each sorted row
  std::int32_t* places;   // for each pair: its sorted row, or -1
  Index expected_rows;    // if all experts are equally likely, for estimates of the work

  constexpr Index k() const { return routes.cols / 2; }
  constexpr Index all_pairs() const { return routes.rows * k(); }
};

// Fills in the offsets, the pairs and the places.
struct SortPairs {
  Routing routing;
};

// Copies each token's row to its sorted rows.
struct Dispatch {
  Routing routing;
  Tensor tokens;
  Tensor sorted;
};

// Each token's row becomes the sum of its sorted rows, in the order of its routes.
struct Combine {
  Routing routing;
  Tensor sorted;
  Tensor tokens;
};

// SwiGlu on sorted rows, each times its gate.
struct GatedSwiGlu {
  Routing routing;
  Tensor x;
  Tensor y;
};

struct GatedSwiGluBackward {
  GatedSwiGlu forward;  // whose x becomes its own gradient
  Tensor dy;
  Tensor d_log_gates;  // of which it writes the pairs that have a sorted row
};

// A matmul for each expert, on its sorted rows. The weights, `b` or else `out`, are stacked one above the other.
struct GroupedMatMul {
  Routing routing;
  Tensor a;
  Tensor b;
  Tensor out;                // of the operands' type, unless it is the weights' gradient, which is f32
  bool transpose_a = false;  // for that gradient
  bool transpose_b = false;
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
  Tensor logits;  // [samples, classes]. A CPU takes only f32
  const Target* targets;
  Index first_class;
  Tensor summaries;  // f32 [samples, kSummaryCols]
};

struct CrossEntropy {
  Tensor logits;
  const Target* targets;
  Index first_class;
  Index all_classes;
  Tensor summaries;  // f32 [parts x samples, kSummaryCols], in the order of the classes
  float smoothing;
  const StepState* state;
  Totals* totals;                // optional
  Tensor d_logits;               // optional, and may be the logits themselves
  bool summarises = false;       // there is only one part, whose summaries this operation writes itself
  float* predictions = nullptr;  // optional, with the totals: the best class of each row that has a label

  constexpr SummariseLogits summary() const { return {logits, targets, first_class, summaries}; }
};

// ---- Optimizers, on vectors

// totals->grad_squares += the sum of squares.
struct SumSquares {
  Tensor grad;  // f32
  Totals* totals;
};

// The optimizers unscale the gradient, clip it by the norm in `totals`, and leave it zero for the next step.
// If that norm is not finite, they change nothing else.
struct Update {
  Tensor weight;   // f32
  Tensor grad;     // f32
  Tensor rounded;  // optional: receives the new weight in the compute type
  float weight_decay;
  float max_norm;  // 0 for no clipping
  const StepState* state;
  const Totals* totals;
  Tensor ema;  // optional, f32: the weight's exponential moving average
  float ema_decay = 0;
  float lr_factor = 1;      // multiplies the step's learning rate
  bool is_gradient = true;  // false if `grad` holds a finished direction, which is neither unscaled nor clipped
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
  bool replaces =
      false;  // the weight is a statistic, and becomes the mean over the step's tokens of what `grad` summed
};

// Muon's first part, which changes no weight: mean = m mean + (1 - m) grad, and then grad = m mean + (1 - m) grad.
struct Nesterov {
  Update update;
  Tensor mean;  // f32
  float momentum;
};

using Op = std::variant<Upload, Download, Zero, Copy, DropoutAdd, Multiply, ExtractPatches, Lookup, LookupBackward,
                        MatMul, WeightsChanged, ColumnSum, Convolve, ReluPool, ReluPoolBackward, Gelu, GeluBackward,
                        SwiGlu, SwiGluBackward, RowMoments, LayerNorm, LayerNormSums, LayerNormBackward, Rope,
                        Attention, MergeAttention, AttentionBackward, ChooseExperts, CountRoutes, ChooseExpertsBackward,
                        SortPairs, Dispatch, Combine, GatedSwiGlu, GatedSwiGluBackward, GroupedMatMul, SummariseLogits,
                        CrossEntropy, SumSquares, AdamW, Sgd, Nesterov>;

}  // namespace vit
