// The embedding lookup and its gradient. The gradient sorts the rows by token first. One thread then adds all the terms
// of an element, in the order of the rows, so it needs no atomics and its bits repeat.
#include "kernels/cuda/simt.cuh"

namespace vit::cuda {
namespace {

// The four features from `feature` on, of one token.
__device__ Quad load_column(const Tensor& table, Index feature, Index column) {
  const Tensor one{table.data + column * size_of(table.dtype), table.dtype, table.rows, 1, table.stride};
  return each([&](int i) { return load(one, feature + i, 0)[0]; });
}

__global__ void lookup(const Lookup op) {
  const auto [row, feature] = own_quad(op.y);
  if (row >= op.y.rows) return;
  const Index column = column_of(op, row);
  store(op.y, row, feature, column == kNoColumn ? Quad{} : load_column(op.table, feature, column));
}

__shared__ std::array<int, kBlock> columns;

// A thread finds its row's place by counting the rows that come before it. That is quadratic, but even for 100,000
// rows it is little beside the head's matmuls.
__global__ void sort_rows(const SortRows op) {
  const auto rows = static_cast<int>(op.lookup.dy.rows);
  const auto column_at = [&](int row) {
    return row < rows ? static_cast<int>(column_of(op.lookup, row)) : std::numeric_limits<int>::max();
  };
  const auto thread = static_cast<int>(threadIdx.x);
  const int row = static_cast<int>(blockIdx.x) * kBlock + thread;
  const int own = column_at(row);
  int place = 0;
  for (int first = 0; first < rows; first += kBlock) {
    columns[thread] = column_at(first + thread);
    __syncthreads();
    for (int i = 0; i < kBlock; ++i) place += columns[i] < own || (columns[i] == own && first + i < row) ? 1 : 0;
    __syncthreads();
  }
  if (row < rows) op.sorted[place] = {own, row};
}

struct SortedBackward {
  LookupBackward op;
  const RowOfColumn* sorted;
};

// The threads at the first place of each column add up all of its rows.
__global__ void lookup_backward(const SortedBackward all) {
  const LookupBackward& op = all.op;
  const auto [first, feature] = own_quad(op.dy);
  if (first >= op.dy.rows) return;
  const int column = all.sorted[first].column;
  if (column == kNoColumn || (first > 0 && all.sorted[first - 1].column == column)) return;
  Quad sums = load_column(op.d_table, feature, column);
  for (Index place = first; place < op.dy.rows && all.sorted[place].column == column; ++place)
    sums = sums + load(op.dy, all.sorted[place].row, feature);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (feature + i < op.dy.cols) op.d_table.row(feature + i)[column] = sums[i];
  }
}

}  // namespace

void launch(cudaStream_t stream, const Lookup& op) { by_quads(lookup, stream, op.y, op); }

void launch(cudaStream_t stream, const SortRows& op) {
  start(sort_rows, stream, ceil_div(op.lookup.dy.rows, kBlock), kBlock, op);
}

void launch(cudaStream_t stream, const LookupBackward& op, const RowOfColumn* sorted) {
  by_quads(lookup_backward, stream, op.dy, {op, sorted});
}

}  // namespace vit::cuda
