// LayerNorm, RMSNorm and their backward. Each reads a row from memory once.
#include "kernels/cuda/octets.cuh"

namespace vit::cuda {
namespace {

// ---- Forward, with a warp for each row. Passes after the first find the row in cache.

template <class T>
__device__ Moments moments_of(const Tensor& x, Index row) {
  if (x.cols == 0) return {};
  const auto count = static_cast<float>(x.cols);
  float total = 0;
  along_row<8>(x.cols, [&](Index col) { total += sum(load8<T>(x, row, col)); });
  const float mean = sum_across(total) / count;
  float squares = 0;
  along_row<8>(x.cols, [&](Index col) {
    const Octet values = load8<T>(x, row, col);
    const Octet distances =
        each<8>([&](int i) { return !std::is_same_v<T, Any> || col + i < x.cols ? values[i] - mean : 0; });
    squares += sum(distances * distances);
  });
  return {count, mean, sum_across(squares)};
}

template <class T>
__global__ void row_moments(const RowMoments op) {
  const Index row = own_row();
  if (row >= op.x.rows) return;
  const Moments moments = moments_of<T>(op.x, row);
  if (lane() == 0) *op.moments.row<Moments>(row) = moments;
}

template <class T>
__global__ void layer_norm(const LayerNorm op) {
  const Index row = own_row();
  if (row >= op.x.rows) return;
  const Moments moments = moments_for(
      op.kind, op.moments.given() ? merge_moments(op.moments, row, op.x.rows) : moments_of<Wide<T>>(op.x, row));
  const float inv_std = 1 / sqrtf(moments.squares / moments.count + op.eps);
  if (lane() == 0) *op.inv_std.row(row) = inv_std;
  along_row<8>(op.x.cols, [&](Index col) {
    const Octet x = load8<Wide<T>>(op.x, row, col);
    const Octet x_hat = each<8>([&](int i) { return (x[i] - moments.mean) * inv_std; });
    store8<T>(op.x_hat, row, col, x_hat);
    store8<T>(op.y, row, col, x_hat * load8<Wide<T>>(op.gain, 0, col) + load8<Wide<T>>(op.bias, 0, col));
  });
}

// ---- Backward

using Sums = std::array<float, 2>;  // as in LayerNormSums

template <class T>
__global__ void layer_norm_sums(const LayerNormSums op) {
  const Index row = own_row();
  if (row >= op.dy.rows) return;
  Sums sums{};
  along_row<8>(op.dy.cols, [&](Index col) {
    const Octet d_x_hat = load8<T>(op.dy, row, col) * load8<Wide<T>>(op.gain, 0, col);
    sums[0] += sum(d_x_hat);
    sums[1] += sum(d_x_hat * load8<T>(op.x_hat, row, col));
  });
  sums = {sum_across(sums[0]), sum_across(sums[1])};
  if (lane() == 0) *op.sums.row<Sums>(row) = sums;
}

// A thread keeps the same eight columns from row to row, so that it can add up their parameters' gradients in
// registers. A team of warps spans a row, or a strip of a wider one, and a block has as many teams as fit.
struct Teams {
  explicit Teams(const Tensor& dy)
      : warps(static_cast<unsigned>(ceil_div(std::min(dy.cols, +kWidestNorm), Index{8} * kWarp))),
        count(kWarps / warps),
        strips(static_cast<unsigned>(ceil_div(dy.cols, kWidestNorm))),
        blocks(static_cast<unsigned>(std::min(ceil_div(dy.rows, kLeastRows * count), kMostBlocks))) {}

  static constexpr Index kLeastRows = 4;     // for a team, so that the terms are a small part of the bytes
  static constexpr Index kMostBlocks = 384;  // which are all resident on an H100

  unsigned warps;  // of a team
  unsigned count;  // in a block
  unsigned strips;
  unsigned blocks;  // for a strip
};
static_assert(kWidestNorm == Index{8} * kBlock);

struct TeamBackward {
  LayerNormBackward op;
  Tensor terms;
  Teams teams;
};

__shared__ std::array<std::array<Sums, kWarps>, 2> warp_sums;  // in turn, so that a row needs one barrier
__shared__ std::array<std::array<Octet, 2>, kBlock> thread_terms;

__device__ Sums sum_over_team(Sums sums, const Teams& teams, unsigned team, unsigned turn) {
  sums = {sum_across(sums[0]), sum_across(sums[1])};
  if (teams.warps == 1) return sums;
  if (lane() == 0) warp_sums[turn % 2][warp()] = sums;
  __syncthreads();
  sums = {};
  for (unsigned i = team * teams.warps; i < (team + 1) * teams.warps; ++i)
    sums = {sums[0] + warp_sums[turn % 2][i][0], sums[1] + warp_sums[turn % 2][i][1]};
  return sums;
}

// dx += inv_std (g - mean(g) - x_hat mean(g x_hat)), where g = dy gain. RMSNorm leaves out mean(g).
template <class T>
__global__ void __launch_bounds__(kBlock, std::is_same_v<T, Any> ? 1 : 3) layer_norm_backward(const TeamBackward all) {
  const LayerNormBackward& op = all.op;
  const Teams& teams = all.teams;
  const unsigned width = teams.warps * kWarp;
  const unsigned team = threadIdx.x / width;
  const unsigned block = blockIdx.x % teams.blocks;
  const Index col = (blockIdx.x / teams.blocks * kBlock + threadIdx.x % width) * Index{8};
  Octet d_gain{};
  Octet d_bias{};
  const auto rows = static_cast<unsigned>(op.dy.rows);
  for (unsigned first = block * teams.count, turn = 0; first < rows; first += teams.blocks * teams.count, ++turn) {
    const Index row = first + team;
    const Octet dy = load8<T>(op.dy, row, col);
    const Octet x_hat = load8<T>(op.x_hat, row, col);
    Octet dx = load8<Wide<T>>(op.dx, row, col);
    const float inv_std = row < op.dy.rows ? *op.inv_std.row(row) : 0;
    const Octet d_x_hat = dy * load8<Wide<T>>(op.gain, 0, col);
    d_gain = d_gain + dy * x_hat;
    d_bias = d_bias + dy;
    Sums sums{sum(d_x_hat), sum(d_x_hat * x_hat)};
    if (!op.sums.given()) sums = sum_over_team(sums, teams, team, turn);
    if (row >= op.dy.rows) continue;
    if (op.sums.given()) sums = *op.sums.row<Sums>(row);
    const float mean = op.kind == NormKind::rms ? 0 : sums[0] / static_cast<float>(op.all_features);
    const float projection = sums[1] / static_cast<float>(op.all_features);
    dx = dx + each<8>([&](int i) { return d_x_hat[i] - (x_hat[i] * projection + mean); }) * inv_std;
    store8<Wide<T>>(op.dx, row, col, dx);
    if (op.branch.to.given())
      store8<T>(op.branch.to, row, col, dropped(op.branch, row, col, dx) + load8<T>(op.branch.plus, row, col));
  }

  thread_terms[threadIdx.x] = {d_gain, d_bias};
  __syncthreads();
  if (team > 0 || col >= op.dy.cols) return;
  for (unsigned other = 1; other < teams.count; ++other) {
    d_gain = d_gain + thread_terms[other * width + threadIdx.x][0];
    d_bias = d_bias + thread_terms[other * width + threadIdx.x][1];
  }
  store8<float>(all.terms, block, col, d_gain);
  store8<float>(all.terms, block, all.terms.cols / 2 + col, d_bias);
}

}  // namespace

void launch(cudaStream_t stream, const RowMoments& op) {
  are_regular(DType::f32, op.x) ? by_rows(row_moments<float>, stream, op.x.rows, op)
                                : by_rows(row_moments<Any>, stream, op.x.rows, op);
}

void launch(cudaStream_t stream, const LayerNorm& op) {
  specialise(are_regular(op.y.dtype, op.y, op.x_hat) && are_regular(DType::f32, op.x, op.gain, op.bias), op.y.dtype,
             [&](auto type) { by_rows(layer_norm<decltype(type)>, stream, op.x.rows, op); });
}

void launch(cudaStream_t stream, const LayerNormSums& op) {
  specialise(are_regular(op.dy.dtype, op.dy, op.x_hat) && are_regular(DType::f32, op.gain), op.dy.dtype,
             [&](auto type) { by_rows(layer_norm_sums<decltype(type)>, stream, op.dy.rows, op); });
}

Tensor shape_of_terms(const LayerNormBackward& op) {
  return {nullptr, DType::f32, Teams(op.dy).blocks, 2 * round_up(op.dy.cols, 8)};
}

void launch(cudaStream_t stream, const LayerNormBackward& op, const Tensor& terms) {
  const Teams teams(op.dy);
  const bool regular = are_regular(op.dy.dtype, op.dy, op.x_hat, op.branch.to, op.branch.plus) &&
                       are_regular(DType::f32, op.dx, op.gain);
  specialise(regular, op.dy.dtype, [&](auto type) {
    start(layer_norm_backward<decltype(type)>, stream, Index{teams.strips} * teams.blocks,
          static_cast<int>(teams.count * teams.warps) * kWarp, {op, terms, teams});
  });
}

}  // namespace vit::cuda
