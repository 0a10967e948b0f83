// Kernels that treat each element on its own.
#include "kernels/cuda/simt.cuh"

namespace vit::cuda {
namespace {

__global__ void copy(const Copy op) {
  const auto [row, col] = own_quad(op.to);
  if (row < op.to.rows) copy_quad(op, row, col);
}

__global__ void gelu_backward(const GeluBackward op) {
  const auto [row, col] = own_quad(op.grad);
  store(op.grad, row, col, load(op.grad, row, col) * load(op.saved, row, col));
}

struct BiasedGelu {
  Gelu gelu;
  Tensor bias;
};

// Both forms are x F(x), for a distribution function F.
__global__ void gelu(const BiasedGelu op) {
  const auto [row, col] = own_quad(op.gelu.x);
  Quad values = load(op.gelu.x, row, col) + load(op.bias, 0, col);
  Quad slopes;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float x = values[i];
    float share = 0;    // F(x)
    float density = 0;  // F'(x)
    if (op.gelu.form == GeluForm::erf) {
      share = 0.5F * erfcf(-0.70710678F * x);
      density = 0.39894228F * expf(-0.5F * x * x);
    } else {
      // (1 + tanh z) / 2 is the logistic function of 2z, and 2z = x (a + b x^2).
      constexpr float a = 2 * 0.79788456F;
      constexpr float b = a * 0.044715F;
      const float odds = expf(-fabsf(x) * (a + b * x * x));
      const float tail = odds / (1 + odds);
      share = x < 0 ? tail : 1 - tail;
      density = tail * (1 - tail) * (a + 3 * b * x * x);
    }
    values[i] = x * share;
    slopes[i] = share + x * density;
  }
  store(op.gelu.y, row, col, values);
  store(op.gelu.x, row, col, slopes);
}

__global__ void extract_patches(const ExtractPatches op) {
  const Spot spot = own_quad(op.patches);
  if (spot.row >= op.patches.rows) return;
  const Sample sample = op.samples[spot.row / op.tokens.size()];
  const auto patch = static_cast<int>(op.tokens.begin + spot.row % op.tokens.size()) - 1;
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
          const int byte = image_byte(op, sample, channel, patch / across * side + feature / side % side,
                                      patch % across * side + feature % side);
          return (static_cast<float>(byte) / 255 - of_channel(op.mean)) / of_channel(op.std);
        }));
}

}  // namespace

cudaError_t load_a_kernel() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, copy);
}

void launch(cudaStream_t stream, const Zero& op) {
  const Tensor& to = op.to;
  const Index element = size_of(to.dtype);
  if (to.size() == 0) return;
  check(to.dense() ? cudaMemsetAsync(to.data, 0, to.bytes(), stream)
                   : cudaMemset2DAsync(to.data, to.stride * element, 0, to.cols * element, to.rows, stream),
        "clear GPU memory");
}

void launch(cudaStream_t stream, const Copy& op) { by_quads(copy, stream, op.to, op); }
void launch(cudaStream_t stream, const GeluBackward& op) { by_quads(gelu_backward, stream, op.grad, op); }
void launch(cudaStream_t stream, const Gelu& op, const Tensor& bias) { by_quads(gelu, stream, op.x, {op, bias}); }
void launch(cudaStream_t stream, const ExtractPatches& op) { by_quads(extract_patches, stream, op.patches, op); }

}  // namespace vit::cuda
