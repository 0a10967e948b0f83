#pragma once

#include "kernels/cpu/memory.hpp"

namespace vit::cpu {

// Whether `multiply` is the faster choice on this CPU. oneDNN has AMX, and the instruction sets other than AVX2 and
// AVX-512.
bool multiplies_in_tiles(DType operands);

// Deals a matmul's blocks out to the threads. No dimension may be empty.
void multiply(const MatMul& op, Workspace& partial_sums);

}  // namespace vit::cpu
