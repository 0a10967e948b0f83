#pragma once

#include "kernels/cpu/memory.hpp"

namespace vit::cpu {

// Deals a matmul's blocks out to the threads. No dimension may be empty.
void multiply(const MatMul& op, Workspace& partial_sums);

}  // namespace vit::cpu
