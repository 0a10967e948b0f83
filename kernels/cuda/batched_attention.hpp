#pragma once

#include "kernels/cuda/heads.hpp"
#include "kernels/cuda/launcher.hpp"
#include "kernels/cuda/matmuls.hpp"

namespace vit::cuda {

// Attention or its backward as batched matmuls around a softmax kernel, for any shape and alignment. The matmuls take
// operands of type `operand`. It goes through the heads, and if need be their queries, in pieces that fit the
// workspace.
void run_batched_attention(Launcher& launcher, Matmuls& matmuls, const AttentionHeads& op, DType operand);

}  // namespace vit::cuda
