#pragma once

#include "kernels/cpu/memory.hpp"

namespace vit::cpu {

// Deals a matmul's blocks out to the threads. No dimension may be empty.
void multiply(const MatMul& op, Workspace& partial_sums);

// Likewise the blocks of all experts together, so that threads share uneven groups. Any dimension may be empty.
void multiply(const GroupedMatMul& op);

}  // namespace vit::cpu
