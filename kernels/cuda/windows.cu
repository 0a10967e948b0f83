// Pooling, and a plain convolution for any shape. Each element gathers its own sum, so none needs atomics.
#include "kernels/conv_geometry.hpp"
#include "kernels/cuda/simt.cuh"

namespace vit::cuda {
namespace {

// Calls visit(tap, row of x) for what lies under the window of a row of y.
template <class Visit>
__device__ void for_inputs(const ConvGeometry& window, Index row, const Visit& visit) {
  for (Index tap = 0; tap < window.taps(); ++tap) {
    const Index input = input_under(window, row % window.outputs(), tap);
    if (input != kOutside) visit(tap, row / window.outputs() * window.inputs() + input);
  }
}

// Calls visit(tap, row of y) for the windows that lie over a row of x.
template <class Visit>
__device__ void for_outputs(const ConvGeometry& window, Index row, const Visit& visit) {
  for (Index tap = 0; tap < window.taps(); ++tap) {
    const Index output = output_over(window, row % window.inputs(), tap);
    if (output != kOutside) visit(tap, row / window.inputs() * window.outputs() + output);
  }
}

__global__ void convolve_y(const Convolve op) {
  const Spot spot = own_quad(op.y);
  if (spot.row >= op.y.rows) return;
  Quad total{};
  for_inputs(op.window, spot.row, [&](Index tap, Index row) {
    for (Index in = 0; in < op.x.cols; ++in)
      total = total + load(op.w, in * op.window.taps() + tap, spot.col) * load(op.x, row, in)[0];
  });
  store(op.y, spot.row, spot.col, total + load(op.bias, 0, spot.col));
}

__global__ void convolve_dx(const Convolve op) {
  const Spot spot = own_quad(op.x);
  if (spot.row >= op.x.rows) return;
  Quad total{};
  for_outputs(op.window, spot.row, [&](Index tap, Index row) {
    for (Index out = 0; out < op.y.cols; out += 4) {
      const Quad dy = load(op.y, row, out);
      total = total + each([&](int i) { return sum(dy * load(op.w, (spot.col + i) * op.window.taps() + tap, out)); });
    }
  });
  store(op.x, spot.row, spot.col, total);
}

// A warp for each four elements, since they are few and their sums are long. Its lanes share out the positions.
__global__ void convolve_dw(const Convolve op) {
  const ConvGeometry& window = op.window;
  const Index quads = ceil_div(op.w.cols, 4);
  const Spot spot{own_row() / quads, own_row() % quads * 4};
  if (spot.row >= op.w.rows) return;
  const Index in = spot.row / window.taps();
  Quad total{};
  for (Index output = lane(); output < window.outputs(); output += kWarp) {
    const Index input = input_under(window, output, spot.row % window.taps());
    if (input == kOutside) continue;
    for (Index x_row = input, y_row = output; x_row < op.x.rows; x_row += window.inputs(), y_row += window.outputs())
      total = total + load(op.y, y_row, spot.col) * load(op.x, x_row, in)[0];
  }
  total = each([&](int i) { return sum_across(total[i]); });
  if (lane() == 0) store(op.w, spot.row, spot.col, load(op.w, spot.row, spot.col) + total);
}

__global__ void swap_channels(const SwapChannels op) {
  const Spot spot = own_quad(op.to);
  if (spot.row >= op.to.rows) return;
  const Index taps = op.to.rows / op.from.cols;
  const Quad values =
      each([&](int i) { return load(op.from, (spot.col + i) * taps + spot.row % taps, spot.row / taps)[0]; });
  store(op.to, spot.row, spot.col, op.accumulate ? values + load(op.to, spot.row, spot.col) : values);
}

__global__ void relu_pool(const ReluPool op) {
  const Spot spot = own_quad(op.y);
  if (spot.row >= op.y.rows) return;
  Quad best{};
  Four<std::uint8_t> winners{{kNoWinner, kNoWinner, kNoWinner, kNoWinner}};
  for_inputs(op.window, spot.row, [&](Index tap, Index row) {
    const Quad x = load(op.x, row, spot.col);
    const auto wins = [&](int i) { return x[i] > best[i] || std::isnan(x[i]); };
    winners = each([&](int i) { return wins(i) ? static_cast<std::uint8_t>(tap) : winners[i]; });
    best = each([&](int i) { return wins(i) ? x[i] : best[i]; });
  });
  store(op.y, spot.row, spot.col, best);
  write(op.winners.row<std::uint8_t>(spot.row) + spot.col, op.y.cols - spot.col, winners);
}

__global__ void relu_pool_backward(const ReluPoolBackward op) {
  const Spot spot = own_quad(op.dx);
  if (spot.row >= op.dx.rows) return;
  Quad total{};
  for_outputs(op.window, spot.row, [&](Index tap, Index row) {
    const Quad dy = load(op.dy, row, spot.col);
    const Four<std::uint8_t> winners = read(op.winners.row<std::uint8_t>(row) + spot.col, op.dx.cols - spot.col);
    total = total + each([&](int i) { return Index{winners[i]} == tap ? dy[i] : 0; });
  });
  store(op.dx, spot.row, spot.col, total);
}

}  // namespace

void launch(cudaStream_t stream, const Convolve& op) {
  switch (op.result) {
    case Convolve::Result::y: return by_quads(convolve_y, stream, op.y, op);
    case Convolve::Result::dx: return by_quads(convolve_dx, stream, op.x, op);
    case Convolve::Result::dw: return by_rows(convolve_dw, stream, op.w.rows * ceil_div(op.w.cols, 4), op);
  }
}

void launch(cudaStream_t stream, const SwapChannels& op) { by_quads(swap_channels, stream, op.to, op); }
void launch(cudaStream_t stream, const ReluPool& op) { by_quads(relu_pool, stream, op.y, op); }
void launch(cudaStream_t stream, const ReluPoolBackward& op) { by_quads(relu_pool_backward, stream, op.dx, op); }

}  // namespace vit::cuda
