#pragma once

#include "kernels/ops.hpp"

namespace vit::cpu {

// Some rows and columns of a matmul's result, summed over a part of the inner dimension. The columns begin on a strip.
struct MatMulBlock {
  Range rows;
  Range cols;
  Range inner;
};

// What becomes of the block's part of b, which a thread packs into memory of its own.
enum class PackedB : std::uint8_t {
  discard,  // each strip is packed just before its use, and then overwritten
  keep,     // for further rows
  reuse,    // the thread's last block kept it
};

// Computes one block on this thread, with its epilogue, and meanwhile fetches the start of the block that will follow.
// Only a block that begins at row 0 adds to `b_sums`.
void multiply_block(const MatMul& op, const MatMulBlock& block, const MatMulBlock& next, PackedB packed_b);

}  // namespace vit::cpu
