// Our own GPU kernels. Each call is one launch unless it says otherwise, and none when there is nothing to write.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/heads.hpp"
#include "kernels/ops.hpp"

namespace vit::cuda {

// Where the blocks of one kernel leave their parts of a sum. The last to finish adds them up in a fixed order, so
// nothing depends on timing, as it would with floating-point atomics.
struct Tally {
  static constexpr int kMostBlocks = 1024;

  std::array<unsigned, kMostBlocks> finished;  // zero between kernels
  std::array<std::array<std::byte, 1024>, kMostBlocks> parts;
};

// Turns a convolution's weight from [a x taps, b] into [b x taps, a], which is between our order and cuDNN's.
struct SwapChannels {
  Tensor from;  // f32
  Tensor to;
  bool accumulate = false;
};

// Fails if the build has no code for the selected GPU.
cudaError_t load_a_kernel();

void launch(cudaStream_t stream, const Zero& op);
void launch(cudaStream_t stream, const Copy& op);
void launch(cudaStream_t stream, const ExtractPatches& op);
void launch(cudaStream_t stream, const MatMul& op);                         // for what cuBLASLt turns down
void launch(cudaStream_t stream, const Gelu& op, const Tensor& bias = {});  // of x + bias
void launch(cudaStream_t stream, const GeluBackward& op);
void launch(cudaStream_t stream, const Convolve& op);  // for what cuDNN turns down
void launch(cudaStream_t stream, const SwapChannels& op);
void launch(cudaStream_t stream, const ReluPool& op);
void launch(cudaStream_t stream, const ReluPoolBackward& op);
void launch(cudaStream_t stream, const RowMoments& op);
void launch(cudaStream_t stream, const LayerNorm& op, const Copy& residual = {});  // which first writes op.x
void launch(cudaStream_t stream, const LayerNormSums& op);
void launch(cudaStream_t stream, const MergeAttention& op);
void launch(cudaStream_t stream, const SummariseLogits& op);
void launch(cudaStream_t stream, const CrossEntropy& op);
void launch(cudaStream_t stream, const AdamW& op);
void launch(cudaStream_t stream, const Sgd& op);

void launch(cudaStream_t stream, const ColumnSum& op, Tally* tally);
void launch(cudaStream_t stream, const SumSquares& op, Tally* tally);
void launch(cudaStream_t stream, const LayerNormBackward& op, Tally* tally);  // two

// `weighted` += the sum of the rows of x times `factor`, in the same pass.
void launch(cudaStream_t stream, const ColumnSum& op, const Tensor& factor, const Tensor& weighted, Tally* tally);

void launch_attention(cudaStream_t stream, const AttentionHeads& op);  // two for backward

}  // namespace vit::cuda
