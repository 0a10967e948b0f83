// ReLU and max pooling in one pass, and its gradient.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/pooling.cpp"
#include "kernels/cpu/pooling.hpp"

#include <hwy/foreach_target.h>  // compiles the rest of this file once for each instruction set

#include "kernels/conv_geometry.hpp"
#include "kernels/cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace vit::cpu::HWY_NAMESPACE {
namespace {

// `input_under` for [outputs, taps], worked out once for all samples.
const Index* tabulate(const ConvGeometry& window) {
  static thread_local Workspace workspace;
  const Index taps = window.taps();
  auto* table = workspace.reserve<Index>(window.outputs() * taps);
  for (Index i = 0; i < window.outputs() * taps; ++i) table[i] = input_under(window, i / taps, i % taps);
  return table;
}

void relu_pool(const ReluPool& op, Range samples) {
  const Index outputs = op.window.outputs();
  const Index taps = op.window.taps();
  const Index pitch = op.x.stride;
  const Index* table = tabulate(op.window);
  for (Index sample = samples.begin; sample < samples.end; ++sample) {
    const float* image = op.x.row(sample * op.window.inputs());
    for (Index output = 0; output < outputs; ++output) {
      const Index* inputs = table + output * taps;
      float* y = op.y.row(sample * outputs + output);
      auto* winners = op.winners.row<std::uint8_t>(sample * outputs + output);
      for_lanes(op.y.cols, [&](auto d, Index c) HWY_ATTR {
        const hn::RebindToSigned<decltype(d)> integers;
        const hn::Rebind<std::uint8_t, decltype(d)> bytes;
        auto best = hn::Zero(d);
        auto winner = hn::Set(integers, kNoWinner);
        for (std::int32_t tap = 0; tap < taps; ++tap) {
          if (inputs[tap] == kOutside) continue;
          const auto x = hn::LoadU(d, image + inputs[tap] * pitch + c);
          const auto wins = hn::Or(x > best, hn::IsNaN(x));  // so that a diverged run shows
          best = hn::IfThenElse(wins, x, best);
          winner = hn::IfThenElse(hn::RebindMask(integers, wins), hn::Set(integers, tap), winner);
        }
        hn::StoreU(best, d, y + c);
        hn::StoreU(hn::DemoteTo(bytes, winner), bytes, winners + c);
      });
    }
  }
}

void relu_pool_backward(const ReluPoolBackward& op, Range samples) {
  const Index channels = op.dx.cols;
  const Index outputs = op.window.outputs();
  const Index taps = op.window.taps();
  const Index* table = tabulate(op.window);
  for (Index sample = samples.begin; sample < samples.end; ++sample) {
    float* image = op.dx.row(sample * op.window.inputs());
    std::fill_n(image, op.window.inputs() * channels, 0.0F);
    for (Index output = 0; output < outputs; ++output) {
      const Index* inputs = table + output * taps;
      const float* dy = op.dy.row(sample * outputs + output);
      const auto* winners = op.winners.row<std::uint8_t>(sample * outputs + output);
      for_lanes(channels, [&](auto d, Index c) HWY_ATTR {
        const hn::RebindToSigned<decltype(d)> integers;
        const auto winner = hn::PromoteTo(integers, hn::LoadU(hn::Rebind<std::uint8_t, decltype(d)>{}, winners + c));
        const auto gradient = hn::LoadU(d, dy + c);
        for (std::int32_t tap = 0; tap < taps; ++tap) {
          if (inputs[tap] == kOutside) continue;
          float* dx = image + inputs[tap] * channels + c;
          const auto won = hn::RebindMask(d, winner == hn::Set(integers, tap));
          hn::StoreU(hn::LoadU(d, dx) + hn::IfThenElseZero(won, gradient), d, dx);
        }
      });
    }
  }
}

}  // namespace
}  // namespace vit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vit::cpu {

HWY_EXPORT(relu_pool);
HWY_EXPORT(relu_pool_backward);

void relu_pool(const ReluPool& op, Range samples) { HWY_DYNAMIC_DISPATCH(relu_pool)(op, samples); }
void relu_pool_backward(const ReluPoolBackward& op, Range samples) {
  HWY_DYNAMIC_DISPATCH(relu_pool_backward)(op, samples);
}

}  // namespace vit::cpu
#endif
