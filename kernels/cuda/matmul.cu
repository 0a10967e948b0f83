// A plain matmul in f32, for any shape, type and alignment. A block of 8 x 8 threads computes a tile of 32 x 32, of
// which each thread holds a patch of 4 x 4.
#include "kernels/cuda/simt.cuh"
#include "kernels/routing.hpp"

namespace vit::cuda {
namespace {

constexpr int kTile = 32;
constexpr int kTileSide = kTile / 4;  // threads
constexpr int kTileThreads = kTileSide * kTileSide;

using Patch = std::array<Quad, 4>;  // its rows

// Both operands lie in shared memory with the summed index first. The spare quad spreads a column over the banks.
using Tile = std::array<std::array<Quad, kTileSide + 1>, kTile>;

__shared__ Tile left_tile;
__shared__ Tile right_tile;

__device__ int patch_row() { return static_cast<int>(threadIdx.x / kTileSide * 4); }
__device__ int patch_col() { return static_cast<int>(threadIdx.x % kTileSide * 4); }

__device__ Patch load_patch(const Tensor& from, Index top, Index left) {
  const Index row = top + patch_row();
  const Index col = left + patch_col();
  return {load(from, row, col), load(from, row + 1, col), load(from, row + 2, col), load(from, row + 3, col)};
}

__device__ void put(Tile& tile, const Patch& patch, bool transpose) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (transpose) {
      tile[patch_col() + i][patch_row() / 4] = each([&](int j) { return patch[j][i]; });
    } else {
      tile[patch_row() + i][patch_col() / 4] = patch[i];
    }
  }
}

// The tile of a b whose corner is at (top, left).
__device__ Patch multiply(const Tensor& a, bool transpose_a, const Tensor& b, bool transpose_b, Index top, Index left) {
  const Index depth = transpose_a ? a.rows : a.cols;
  Patch out{};
  for (Index first = 0; first < depth; first += kTile) {
    put(left_tile, load_patch(a, transpose_a ? first : top, transpose_a ? top : first), !transpose_a);
    put(right_tile, load_patch(b, transpose_b ? left : first, transpose_b ? first : left), transpose_b);
    __syncthreads();
    const auto count = static_cast<int>(std::min<Index>(depth - first, +kTile));
#pragma unroll 4
    for (int k = 0; k < count; ++k) {
      const Quad column = left_tile[k][patch_row() / 4];
      const Quad row = right_tile[k][patch_col() / 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) out[i] = out[i] + row * column[i];
    }
    __syncthreads();
  }
  return out;
}

// The tensors are the first of their batch.
struct Batch {
  Tensor a, b, out, bias;
  bool transpose_a, transpose_b, accumulate;
  unsigned down, across;  // tiles of `out`
};

__global__ void __launch_bounds__(kTileThreads) matmul(const Batch op) {
  const auto own = [&](Tensor matrix) {
    matrix.data = matrix.row<std::byte>(blockIdx.x / op.across / op.down * matrix.rows);
    return matrix;
  };
  const Index top = Index{blockIdx.x / op.across % op.down} * kTile;
  const Index left = Index{blockIdx.x % op.across} * kTile;
  const Tensor out = own(op.out);
  const Patch sums = multiply(own(op.a), op.transpose_a, own(op.b), op.transpose_b, top, left);
  const Patch before = op.accumulate ? load_patch(out, top, left) : Patch{};
  const Quad bias = load(op.bias, 0, left + patch_col());
#pragma unroll
  for (int i = 0; i < 4; ++i) store(out, top + patch_row() + i, left + patch_col(), sums[i] + bias + before[i]);
}

struct Groups {
  GroupedMatMul op;
  unsigned across;  // tiles of `out`
};

// Blocks count down through each expert's tiles in turn. Those past the last have nothing to do.
__global__ void __launch_bounds__(kTileThreads) grouped_matmul(const Groups all) {
  const GroupedMatMul& op = all.op;
  const Index left = Index{blockIdx.x % all.across} * kTile;
  Index top = Index{blockIdx.x / all.across} * kTile;
  for (Index group = 0; group < op.routing.experts.size(); ++group) {
    const ExpertMatMul own = matmul_of(op, group);
    if (top >= own.out.rows) {
      top -= round_up(own.out.rows, kTile);
      continue;
    }
    const Patch sums = multiply(own.a, op.transpose_a, own.b, op.transpose_b, top, left);
    const Patch before = op.transpose_a ? load_patch(own.out, top, left) : Patch{};
#pragma unroll
    for (int i = 0; i < 4; ++i) store(own.out, top + patch_row() + i, left + patch_col(), sums[i] + before[i]);
    return;
  }
}

}  // namespace

void launch(cudaStream_t stream, const GroupedMatMul& op) {
  const Index across = ceil_div(op.out.cols, kTile);
  const Index down = op.out.rows / kTile + op.routing.experts.size();
  start(grouped_matmul, stream, down * across, kTileThreads, {op, static_cast<unsigned>(across)});
}

void launch(cudaStream_t stream, const MatMul& op, Index count) {
  const auto first = [&](const Tensor& stack) { return stack.row_range({0, stack.rows / count}); };
  const Index down = ceil_div(op.out.rows / count, kTile);
  const Index across = ceil_div(op.out.cols, kTile);
  start(matmul, stream, count * down * across, kTileThreads,
        {first(op.a), first(op.b), first(op.out), op.bias, op.transpose_a, op.transpose_b, op.accumulate,
         static_cast<unsigned>(down), static_cast<unsigned>(across)});
}

}  // namespace vit::cuda
