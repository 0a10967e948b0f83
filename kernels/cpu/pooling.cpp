#include "kernels/cpu/pooling.hpp"

#include <cmath>

#include "kernels/conv_geometry.hpp"
#include "kernels/cpu/memory.hpp"

namespace vit::cpu {
namespace {

// `input_under` for [outputs, taps], worked out once for all samples.
const Index* tabulate(const ConvGeometry& window) {
  static thread_local Workspace workspace;
  const Index taps = window.taps();
  auto* table = workspace.reserve<Index>(window.outputs() * taps);
  for (Index i = 0; i < window.outputs() * taps; ++i) table[i] = input_under(window, i / taps, i % taps);
  return table;
}

// In words as wide as the floats and without a branch, so that the compiler uses vectors. NaN beats any number.
void keep_larger(const float* __restrict x, std::int32_t tap, Index count, float* __restrict best,
                 std::int32_t* __restrict winners) {
  for (Index c = 0; c < count; ++c) {
    const std::int32_t wins = (x[c] > best[c] ? -1 : 0) | (std::isnan(x[c]) ? -1 : 0);
    winners[c] ^= (winners[c] ^ tap) & wins;
    best[c] = wins != 0 ? x[c] : best[c];
  }
}

}  // namespace

void relu_pool(const ReluPool& op, Range samples) {
  static thread_local Workspace workspace;
  const Index channels = op.y.cols;
  const Index outputs = op.window.outputs();
  const Index taps = op.window.taps();
  const Index* table = tabulate(op.window);
  auto* winners = workspace.reserve<std::int32_t>(channels);
  for (Index row = samples.begin * outputs; row < samples.end * outputs; ++row) {
    const Index first = row / outputs * op.window.inputs();
    const Index* inputs = table + row % outputs * taps;
    std::fill_n(op.y.row(row), channels, 0.0F);
    std::fill_n(winners, channels, kNoWinner);
    for (std::int32_t tap = 0; tap < taps; ++tap) {
      if (inputs[tap] != kOutside) keep_larger(op.x.row(first + inputs[tap]), tap, channels, op.y.row(row), winners);
    }
    std::copy_n(winners, channels, op.winners.row<std::uint8_t>(row));
  }
}

void relu_pool_backward(const ReluPoolBackward& op, Range samples) {
  const Index outputs = op.window.outputs();
  const Index* table = tabulate(op.window);
  for (Index sample = samples.begin; sample < samples.end; ++sample) {
    float* dx = op.dx.row(sample * op.window.inputs());
    std::fill_n(dx, op.window.inputs() * op.dx.cols, 0.0F);
    for (Index output = 0; output < outputs; ++output) {
      const Index* inputs = table + output * op.window.taps();
      const float* dy = op.dy.row(sample * outputs + output);
      const auto* winners = op.winners.row<std::uint8_t>(sample * outputs + output);
      for (Index c = 0; c < op.dx.cols; ++c) {
        if (winners[c] != kNoWinner) dx[inputs[winners[c]] * op.dx.cols + c] += dy[c];
      }
    }
  }
}

}  // namespace vit::cpu
