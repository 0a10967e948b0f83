// Sums over many rows. How they are cut among blocks depends on their size alone, so replicas agree to the bit.
#include "kernels/cuda/octets.cuh"

namespace vit::cuda {
namespace {

constexpr Index kStrip = Index{8} * kWarp;  // the columns of one block

using Strip = std::array<Octet, kWarp>;
static_assert(sizeof(Strip) <= sizeof(Tally::parts[0]));

__shared__ std::array<Strip, kWarps> strips;
__shared__ std::array<double, kWarps> squares;
__shared__ bool is_last;

// Whether all other blocks of `count` have finished. If so, this one can see what they wrote.
__device__ bool finishes_last(unsigned& finished, unsigned count) {
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) is_last = atomicInc(&finished, count - 1) == count - 1;  // which wraps to zero
  __syncthreads();
  __threadfence();
  return is_last;
}

__device__ Octet sum_over_warps(const Octet& own) {
  strips[warp()][lane()] = own;
  __syncthreads();
  Octet total{};
  for (const Strip& strip : strips) total = total + strip[lane()];
  return total;
}

struct ColumnSums {
  Tensor x;
  Tensor sums;
  Tensor more_sums;
  unsigned chunks;  // of the rows, which are dealt out to them a warp at a time
  Tally* tally;
};

template <class T>
__global__ void column_sums(const ColumnSums op) {
  const unsigned strip = blockIdx.x / op.chunks;
  const Index col = strip * kStrip + Index{8} * lane();
  Octet total{};
  for (Index row = blockIdx.x % op.chunks * kWarps + warp(); row < op.x.rows; row += Index{op.chunks} * kWarps)
    total = total + load8<T>(op.x, row, col);
  total = sum_over_warps(total);

  if (op.chunks > 1) {
    const auto part = [&](unsigned block) -> Octet& {
      return reinterpret_cast<Strip&>(op.tally->parts[block])[lane()];
    };
    if (warp() == 0) part(blockIdx.x) = total;
    if (!finishes_last(op.tally->finished[strip], op.chunks)) return;
    total = {};
    for (unsigned chunk = warp(); chunk < op.chunks; chunk += kWarps) {
      const Octet term = part(strip * op.chunks + chunk);
      total = total + term;
    }
    total = sum_over_warps(total);
  }
  if (warp() > 0) return;
  const auto add_to = [&](const Tensor& sums, Index at) { store8<Any>(sums, 0, at, load8<Any>(sums, 0, at) + total); };
  const Index split = round_up(op.sums.cols, 8);
  col < split ? add_to(op.sums, col) : add_to(op.more_sums, col - split);
}

struct TalliedSquares {
  SumSquares sum;
  Tally* tally;
};

__global__ void sum_squares(const TalliedSquares op) {
  const Tensor& grad = op.sum.grad;
  const auto part = [&](unsigned block) -> double& { return reinterpret_cast<double&>(op.tally->parts[block]); };
  double total = 0;
  for (Index col = 4 * (Index{blockIdx.x} * kBlock + threadIdx.x); col < grad.cols;
       col += Index{gridDim.x} * 4 * kBlock) {
    const Quad values = load(grad, 0, col);
    total += sum(values * values);
  }
  total = sum_over_block(total, squares);
  if (threadIdx.x == 0) part(blockIdx.x) = total;
  if (!finishes_last(op.tally->finished[0], gridDim.x)) return;
  total = 0;
  for (unsigned block = threadIdx.x; block < gridDim.x; block += kBlock) total += part(block);
  total = sum_over_block(total, squares);
  if (threadIdx.x == 0) op.sum.totals->grad_squares += total;
}

}  // namespace

void launch(cudaStream_t stream, const ColumnSum& op, Tally* tally, const Tensor& more_sums) {
  if (op.x.size() == 0) return;
  constexpr Index kLeastRows = Index{8} * kWarps;  // so that adding up the chunks is a small part of the work
  const Index count = ceil_div(op.x.cols, kStrip);
  const Index chunks = std::max<Index>(1, std::min(ceil_div(op.x.rows, kLeastRows), Tally::kMostBlocks / count));
  specialise(are_regular(op.x.dtype, op.x), op.x.dtype, [&](auto type) {
    start(column_sums<decltype(type)>, stream, count * chunks, kBlock,
          {op.x, op.sums, more_sums, static_cast<unsigned>(chunks), tally});
  });
}

void launch(cudaStream_t stream, const SumSquares& op, Tally* tally) {
  const Index blocks = ceil_div(op.grad.cols, Index{16} * kBlock);
  start(sum_squares, stream, std::min<Index>(blocks, Tally::kMostBlocks), kBlock, {op, tally});
}

}  // namespace vit::cuda
