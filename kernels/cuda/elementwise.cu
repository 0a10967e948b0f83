// Kernels that treat each element, or each pair of elements, on its own.
#include <utility>

#include "kernels/cuda/octets.cuh"
#include "kernels/routing.hpp"

namespace vit::cuda {
namespace {

template <class From, class To>
__global__ void copy(const DropoutAdd op) {
  const auto [row, col] = own_pack<8>(op.to);
  if (row >= op.to.rows) return;
  const Octet values = dropped(op, row, col, load8<From>(op.from, row, col));
  store8<To>(op.to, row, col, op.plus.given() ? values + load8<To>(op.plus, row, col) : values);
}

// Both forms of GELU are x F(x), for a distribution function F.
struct Distribution {
  float share;    // F(x)
  float density;  // F'(x)
};

__device__ inline Distribution normal(float x) {
  return {0.5F + 0.5F * erff(0.70710678F * x), 0.39894228F * expf(-0.5F * x * x)};
}

// (1 + tanh z) / 2 is the logistic function of 2z, and 2z = x (a + b x^2).
__device__ inline Distribution logistic(float x) {
  constexpr float a = 2 * 0.79788456F;
  constexpr float b = a * 0.044715F;
  const float odds = expf(-fabsf(x) * (a + b * x * x));
  const float tail = odds / (1 + odds);
  return {x < 0 ? tail : 1 - tail, tail * (1 - tail) * (a + 3 * b * x * x)};
}

// rule(x, its distribution) for each element.
template <class Rule>
__device__ inline Octet in_form(GeluForm form, const Octet& x, const Rule& rule) {
  if (form == GeluForm::erf) return each<8>([&](int i) { return rule(x[i], normal(x[i])); });
  return each<8>([&](int i) { return rule(x[i], logistic(x[i])); });
}

template <class T>
__global__ void gelu(const Gelu op) {
  const auto [row, col] = own_pack<8>(op.x);
  store8<T>(op.y, row, col,
            in_form(op.form, load8<T>(op.x, row, col), [](float x, Distribution at) { return x * at.share; }));
}

template <class T>
__global__ void gelu_backward(const GeluBackward op) {
  const auto [row, col] = own_pack<8>(op.grad);
  const Octet grad = load8<T>(op.grad, row, col);
  const Octet derivative = in_form(op.form, load8<T>(op.saved, row, col),
                                   [](float x, Distribution at) { return at.share + x * at.density; });
  store8<T>(op.grad, row, col, grad * derivative);
}

// SiLU is x F(x) too, for the logistic function of x itself.
__device__ inline Distribution sigmoid(float x) {
  const float odds = expf(-fabsf(x));
  const float tail = odds / (1 + odds);
  return {x < 0 ? tail : 1 - tail, tail * (1 - tail)};
}

// A thread takes eight columns of x, which are four pairs of gate and up.
__device__ inline Quad swiglu_of(const Octet& x) {
  return each([&x](int i) { return x[2 * i] * sigmoid(x[2 * i]).share * x[2 * i + 1]; });
}

__device__ inline Octet swiglu_gradient(const Octet& x, const Quad& dy) {
  return each<8>([&x, &dy](int i) {
    const float gate = x[i / 2 * 2];
    const Distribution at = sigmoid(gate);
    return dy[i / 2] * (i % 2 == 0 ? x[i | 1] * (at.share + gate * at.density) : gate * at.share);
  });
}

template <class T>
__global__ void swiglu(const SwiGlu op) {
  const auto [row, col] = own_pack<8>(op.x);
  store(op.y, row, col / 2, swiglu_of(load8<T>(op.x, row, col)));
}

template <class T>
__global__ void swiglu_backward(const SwiGluBackward op) {
  const auto [row, col] = own_pack<8>(op.x);
  store8<T>(op.dx, row, col, swiglu_gradient(load8<T>(op.x, row, col), load(op.dy, row, col / 2)));
}

template <class T>
__global__ void gated_swiglu(const GatedSwiGlu op) {
  const auto [row, col] = own_pack<8>(op.x);
  if (row >= sorted_rows(op.routing)) return;
  store(op.y, row, col / 2, swiglu_of(load8<T>(op.x, row, col)) * route_of(op.routing, op.routing.pairs[row]).gate);
}

template <class T>
__global__ void gated_swiglu_backward(const GatedSwiGluBackward op) {
  const GatedSwiGlu& forward = op.forward;
  const Index row = own_row();
  if (row >= sorted_rows(forward.routing)) return;
  const Index pair = forward.routing.pairs[row];
  float total = 0;
  along_row<8>(forward.x.cols, [&](Index col) {
    const Octet x = load8<T>(forward.x, row, col);
    const Quad dy = load(op.dy, row, col / 2) * route_of(forward.routing, pair).gate;
    total += sum(swiglu_of(x) * dy);
    store8<T>(forward.x, row, col, swiglu_gradient(x, dy));
  });
  total = sum_across(total);
  if (lane() == 0) op.d_log_gates.row(0)[pair] = total;
}

__global__ void multiply(const Multiply op) {
  const auto [row, col] = own_quad(op.to);
  const Quad scaled = load(op.a, row, col) * factor_of(op);
  store(op.to, row, col, op.b.given() ? scaled * load(op.b, row, col) : scaled);
}

struct RopePairs {
  Rope op;
  Tensor pairs;    // only a shape: a row for each head, and a column for each of its pairs
  unsigned heads;  // in a row of the operands
};

template <class T>
__global__ void rope(const RopePairs all) {
  const Rope& op = all.op;
  const Spot spot = own_pack<8>(all.pairs);
  if (spot.row >= all.pairs.rows) return;
  const unsigned row = static_cast<unsigned>(spot.row) / all.heads;
  const auto in_group = static_cast<unsigned>(op.heads());
  const unsigned key_head = static_cast<unsigned>(spot.row) % all.heads / in_group;
  const unsigned head = static_cast<unsigned>(spot.row) % in_group;
  const auto halves = [half = all.pairs.cols](const Tensor& vector) {
    return Tensor{vector.data, vector.dtype, 2, half};
  };
  const Tensor from = halves(head_of(op, op.from, row, key_head, head));
  const Tensor to = halves(head_of(op, op.to, row, key_head, head));
  const Tensor angles = halves({op.angles.row<std::byte>(row % static_cast<unsigned>(op.angles.rows)), DType::f32});
  const Octet cosine = load8<Wide<T>>(angles, 0, spot.col);
  const Octet sine = load8<Wide<T>>(angles, 1, spot.col) * (op.inverse ? -1.0F : 1.0F);
  const Octet low = load8<T>(from, 0, spot.col);
  const Octet high = load8<T>(from, 1, spot.col);
  const bool turns = std::cmp_less_equal(head, op.group);
  store8<T>(to, 0, spot.col, turns ? each<8>([&](int i) { return low[i] * cosine[i] - high[i] * sine[i]; }) : low);
  store8<T>(to, 1, spot.col, turns ? high * cosine + low * sine : high);
}

__global__ void extract_patches(const ExtractPatches op) {
  const Spot spot = own_quad(op.patches);
  if (spot.row >= op.patches.rows) return;
  const auto count = static_cast<unsigned>(op.numbers.size());
  const Crop crop = op.crops[static_cast<unsigned>(spot.row) / count];
  const auto patch = static_cast<int>(op.numbers.begin + static_cast<unsigned>(spot.row) % count);
  const auto side = static_cast<int>(op.patch_size);
  const int across = static_cast<int>(op.image_size) / side;
  store(op.patches, spot.row, spot.col, each([&](int i) {
          if (patch < 0 || spot.col + i >= op.patches.cols) return 0.0F;
          const int feature = static_cast<int>(op.first_feature + spot.col) + i;
          const int channel = feature / (side * side);
          // An index that is only known at run time would move the arguments out of constant memory.
          const auto of_channel = [&](const std::array<float, 3>& all) {
            return channel == 0 ? all[0] : channel == 1 ? all[1] : all[2];
          };
          const int byte = image_byte(op, crop, channel, patch / across * side + feature / side % side,
                                      patch % across * side + feature % side);
          return (static_cast<float>(byte) / 255 - of_channel(op.mean)) / of_channel(op.std);
        }));
}

}  // namespace

cudaError_t load_a_kernel() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, extract_patches);
}

void launch(cudaStream_t stream, const Zero& op) {
  const Tensor& to = op.to;
  const Index element = size_of(to.dtype);
  if (to.size() == 0) return;
  check(to.dense() ? cudaMemsetAsync(to.data, 0, to.bytes(), stream)
                   : cudaMemset2DAsync(to.data, to.stride * element, 0, to.cols * element, to.rows, stream),
        "clear GPU memory");
}

void launch(cudaStream_t stream, const DropoutAdd& op) {
  specialise(are_regular(op.from.dtype, op.from) && are_regular(op.to.dtype, op.to, op.plus), op.from.dtype,
             op.to.dtype,
             [&](auto from, auto to) { by_packs<8>(copy<decltype(from), decltype(to)>, stream, op.to, op); });
}

void launch(cudaStream_t stream, const Multiply& op) { by_quads(multiply, stream, op.to, op); }

void launch(cudaStream_t stream, const Gelu& op) {
  specialise(are_regular(op.x.dtype, op.x, op.y), op.x.dtype,
             [&](auto type) { by_packs<8>(gelu<decltype(type)>, stream, op.x, op); });
}

void launch(cudaStream_t stream, const GeluBackward& op) {
  specialise(are_regular(op.grad.dtype, op.grad, op.saved), op.grad.dtype,
             [&](auto type) { by_packs<8>(gelu_backward<decltype(type)>, stream, op.grad, op); });
}

void launch(cudaStream_t stream, const SwiGlu& op) {
  specialise(are_regular(op.x.dtype, op.x), op.x.dtype,
             [&](auto type) { by_packs<8>(swiglu<decltype(type)>, stream, op.x, op); });
}

void launch(cudaStream_t stream, const SwiGluBackward& op) {
  specialise(are_regular(op.x.dtype, op.x, op.dx), op.x.dtype,
             [&](auto type) { by_packs<8>(swiglu_backward<decltype(type)>, stream, op.x, op); });
}

void launch(cudaStream_t stream, const GatedSwiGlu& op) {
  specialise(are_regular(op.x.dtype, op.x), op.x.dtype,
             [&](auto type) { by_packs<8>(gated_swiglu<decltype(type)>, stream, op.x, op); });
}

void launch(cudaStream_t stream, const GatedSwiGluBackward& op) {
  const Tensor& x = op.forward.x;
  specialise(are_regular(x.dtype, x), x.dtype,
             [&](auto type) { by_rows(gated_swiglu_backward<decltype(type)>, stream, x.rows, op); });
}

void launch(cudaStream_t stream, const Rope& op) {
  const Index heads = op.from.k.key_heads() * op.heads();
  const DType dtype = op.from.q.tensor.dtype;
  const Tensor pairs{nullptr, dtype, op.from.q.tensor.rows * heads, op.angles.cols / 2};
  bool regular = pairs.cols % 8 == 0 && are_regular(DType::f32, op.angles);
  for (const HeadView& view : {op.from.q, op.from.k, op.from.v, op.to.q, op.to.k, op.to.v})
    regular = regular && are_regular(dtype, view.tensor) && view.offset % 8 == 0 && view.stride % 8 == 0;
  specialise(regular, dtype, [&](auto type) {
    by_packs<8>(rope<decltype(type)>, stream, pairs, {op, pairs, static_cast<unsigned>(heads)});
  });
}

void launch(cudaStream_t stream, const ExtractPatches& op) { by_quads(extract_patches, stream, op.patches, op); }

}  // namespace vit::cuda
