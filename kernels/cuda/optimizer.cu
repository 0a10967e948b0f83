// The optimizers. One pass unscales, clips, updates, rounds and averages the new weight, and clears the gradient.
#include "kernels/cuda/simt.cuh"

namespace vit::cuda {
namespace {

constexpr Index kBlockElements = Index{16} * kBlock;

// Double precision is slow on most GPUs, so one thread works these out for its block.
__shared__ float factor;
__shared__ float pace;  // of the EMA
__shared__ AdamRates rates;

// Replaces the weights by rule(column, weights, clipped gradients).
template <class Rule>
__device__ void apply(const Update& op, const Rule& rule) {
  if (threadIdx.x == 0) {
    factor = gradient_factor(op);
    pace = ema_rate(op);
  }
  __syncthreads();
  const Index first = blockIdx.x * kBlockElements;
  for (Index col = first + Index{4} * threadIdx.x; col < first + kBlockElements; col += Index{4} * kBlock) {
    if (!std::isnan(factor)) {
      const Quad updated = rule(col, load(op.weight, 0, col), load(op.grad, 0, col) * factor);
      store(op.weight, 0, col, updated);
      store(op.rounded, 0, col, updated);
      const Quad old = load(op.ema, 0, col);
      store(op.ema, 0, col, each([&](int i) { return old[i] + (updated[i] - old[i]) * pace; }));
    }
    store(op.grad, 0, col, {});
  }
}

__global__ void adamw(const AdamW op) {
  if (threadIdx.x == 0) rates = rates_of(op);
  apply(op.update, [&](Index col, const Quad& weight, const Quad& grad) {
    Quad mean = load(op.mean, 0, col);
    Quad square = load(op.square, 0, col);
    mean = each([&](int i) { return mean[i] + (grad[i] - mean[i]) * rates.mean; });
    square = each([&](int i) { return square[i] + (grad[i] * grad[i] - square[i]) * rates.square; });
    store(op.mean, 0, col, mean);
    store(op.square, 0, col, square);
    return each([&](int i) {
      const float direction = mean[i] / (sqrtf(square[i]) * rates.unbias + op.eps);
      return weight[i] - (direction * rates.step_size + weight[i] * rates.decay);
    });
  });
}

__global__ void sgd(const Sgd op) {
  apply(op.update, [&](Index col, const Quad& weight, const Quad& grad) {
    if (op.replaces) return grad * op.update.state->token_weight;
    const Quad direction = grad + weight * op.update.weight_decay + load(op.velocity, 0, col) * op.momentum;
    store(op.velocity, 0, col, direction);
    return weight + direction * -lr_of(op.update);
  });
}

__global__ void nesterov(const Nesterov op) {
  if (threadIdx.x == 0) factor = gradient_factor(op.update);
  __syncthreads();
  if (std::isnan(factor)) return;
  const Index first = blockIdx.x * kBlockElements;
  for (Index col = first + Index{4} * threadIdx.x; col < first + kBlockElements; col += Index{4} * kBlock) {
    const Quad share = load(op.update.grad, 0, col) * (factor * (1 - op.momentum));
    const Quad mean = load(op.mean, 0, col) * op.momentum + share;
    store(op.mean, 0, col, mean);
    store(op.update.grad, 0, col, mean * op.momentum + share);
  }
}

Index blocks_for(const Update& op) { return ceil_div(op.weight.cols, kBlockElements); }

}  // namespace

void launch(cudaStream_t stream, const AdamW& op) { start(adamw, stream, blocks_for(op.update), kBlock, op); }
void launch(cudaStream_t stream, const Sgd& op) { start(sgd, stream, blocks_for(op.update), kBlock, op); }
void launch(cudaStream_t stream, const Nesterov& op) { start(nesterov, stream, blocks_for(op.update), kBlock, op); }

}  // namespace vit::cuda
