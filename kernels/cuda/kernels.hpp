// Our own GPU kernels. None is launched when there is nothing to write.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/cutlass/grouped.hpp"
#include "kernels/cuda/heads.hpp"
#include "kernels/cuda/workspace.hpp"
#include "kernels/ops.hpp"

namespace vit::cuda {

// Where the blocks of one kernel leave their parts of a sum. The last to finish adds them up in a fixed order, so
// nothing depends on timing, as it would with floating-point atomics.
struct Tally {
  static constexpr int kMostBlocks = 1024;

  std::array<unsigned, kMostBlocks> finished;  // zero between kernels
  alignas(16) std::array<std::array<std::byte, 1024>, kMostBlocks> parts;
};

// Fails if the build has no code for the selected GPU.
cudaError_t load_a_kernel();

void launch(cudaStream_t stream, const Zero& op);
void launch(cudaStream_t stream, const DropoutAdd& op);
// It also cuts `from` to the shape of `to`, or pads it with zeros.
inline void launch(cudaStream_t stream, const Copy& op) { launch(stream, DropoutAdd{op.from, op.to}); }
void launch(cudaStream_t stream, const Multiply& op);
void launch(cudaStream_t stream, const ExtractPatches& op);
void launch(cudaStream_t stream, const Lookup& op);
void launch(cudaStream_t stream, const LookupBackward& op, Workspace& workspace);
void launch(cudaStream_t stream, const Gelu& op);  // which leaves x as it is
void launch(cudaStream_t stream, const GeluBackward& op);
void launch(cudaStream_t stream, const SwiGlu& op);
void launch(cudaStream_t stream, const SwiGluBackward& op);
void launch(cudaStream_t stream, const Rope& op);
void launch(cudaStream_t stream, const ReluPool& op);
void launch(cudaStream_t stream, const ReluPoolBackward& op);
void launch(cudaStream_t stream, const RowMoments& op);
void launch(cudaStream_t stream, const LayerNorm& op);
void launch(cudaStream_t stream, const LayerNormSums& op);
void launch(cudaStream_t stream, const MergeAttention& op);
void launch(cudaStream_t stream, const ChooseExperts& op);
void launch(cudaStream_t stream, const CountRoutes& op);
void launch(cudaStream_t stream, const ChooseExpertsBackward& op);
void launch(cudaStream_t stream, const SortPairs& op, Workspace& workspace);
void launch(cudaStream_t stream, const Dispatch& op);
void launch(cudaStream_t stream, const Combine& op);
void launch(cudaStream_t stream, const GatedSwiGlu& op);
void launch(cudaStream_t stream, const GatedSwiGluBackward& op);
void launch(cudaStream_t stream, const SummariseLogits& op);
void launch(cudaStream_t stream, const CrossEntropy& op);
void launch(cudaStream_t stream, const AdamW& op);
void launch(cudaStream_t stream, const Sgd& op);
void launch(cudaStream_t stream, const Nesterov& op);
void launch(cudaStream_t stream, const SumSquares& op, Tally* tally);

// `more_sums` takes the columns after those of `op.sums`, from the next multiple of 8 on.
void launch(cudaStream_t stream, const ColumnSum& op, Tally* tally, const Tensor& more_sums = {});

// ---- LayerNorm's backward

inline constexpr Index kWidestNorm = 2048;  // features; a wider row needs `sums`

// Its blocks leave their terms of d_gain and of d_bias side by side in `terms`, for a ColumnSum.
Tensor shape_of_terms(const LayerNormBackward& op);
void launch(cudaStream_t stream, const LayerNormBackward& op, const Tensor& terms);

// ---- For what the libraries turn down

// Each operand is `count` matrices, one above the other. It leaves out `b_sums` and the epilogue.
void launch(cudaStream_t stream, const MatMul& op, Index count);
void launch(cudaStream_t stream, const GroupedMatMul& op);
void launch(cudaStream_t stream, const Convolve& op);

// ---- Around the libraries' calls

// Describes each expert's matmul for CUTLASS, without a word to the host.
GroupedProblems describe_groups(cudaStream_t stream, const GroupedMatMul& op, Workspace& workspace);

// Turns a convolution's weight from [a x taps, b] into [b x taps, a], which is between our order and cuDNN's.
struct SwapChannels {
  Tensor from;
  Tensor to;
  bool accumulate = false;
};

// Copies `height` tokens of some heads into matrices one above the other, padded with zeros, or back.
struct StackHeads {
  Heads heads;
  unsigned first_task;  // as Heads counts them
  Index first_token;
  Index height;
  Tensor stack;  // [tasks x height, a multiple of 8]
  bool unstack = false;
};

// weights = dropout(softmax(scores / sqrt(head_dim))), on stacks of [queries, keys]. Padding and masked keys become
// zero.
struct Softmax {
  AttentionShape shape;
  Dropout dropout;
  Tensor log_sum_exp;   // of all tasks and queries
  unsigned first_task;  // a task is one query head of one sample here
  Index first_query;
  Index height;
  Tensor scores;  // f32
  Tensor weights;
};

// Reads `log_sum_exp`, and writes `weights` again, and `d_scores`.
struct SoftmaxBackward {
  Softmax forward;
  Heads out;
  Heads d_out;
  Tensor d_weights;  // f32
  Tensor d_scores;
};

// For cuDNN: 1 where dropout keeps a query's weight of a key, and 0 where it does not or the key is masked.
struct DropoutMask {
  AttentionShape shape;
  Dropout dropout;
  Tensor mask;  // 16-bit [samples x query heads x queries, the keys rounded up to a multiple of 8]
};

// For cuDNN: what it adds to the scores, so that a query gives no weight to the keys before its first.
struct EarlyKeyBias {
  static constexpr float kHidden = -30000;  // finite, in f16 too, so that a query without keys gives no NaN

  AttentionShape shape;
  Tensor bias;  // 16-bit [samples x queries, the keys rounded up to a multiple of 8]
};

void launch(cudaStream_t stream, const DropoutMask& op);
void launch(cudaStream_t stream, const EarlyKeyBias& op);
void launch(cudaStream_t stream, const SwapChannels& op);
void launch(cudaStream_t stream, const StackHeads& op);
void launch(cudaStream_t stream, const Softmax& op);
void launch(cudaStream_t stream, const SoftmaxBackward& op);

}  // namespace vit::cuda
