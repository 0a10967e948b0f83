// Which input positions a sliding window meets, for the kernels of both backends.
#pragma once

#include "kernels/ops.hpp"

namespace vit {

inline constexpr Index kOutside = -1;

// The input position under `tap` of the window at `output`, or kOutside in the padding.
constexpr Index input_under(const ConvGeometry& window, Index output, Index tap) {
  Index input = 0;
  Index scale = 1;
  for (std::size_t dim = 3; dim-- > 0;) {
    const Index at = output % window.output(dim) * window.stride[dim] + tap % window.kernel[dim] - window.padding[dim];
    if (at < 0 || at >= window.input[dim]) return kOutside;
    input += at * scale;
    scale *= window.input[dim];
    output /= window.output(dim);
    tap /= window.kernel[dim];
  }
  return input;
}

// The output position whose window has `tap` on `input`, or kOutside if there is none.
constexpr Index output_over(const ConvGeometry& window, Index input, Index tap) {
  Index output = 0;
  Index scale = 1;
  for (std::size_t dim = 3; dim-- > 0;) {
    const Index start = input % window.input[dim] + window.padding[dim] - tap % window.kernel[dim];
    const Index at = start / window.stride[dim];
    if (start < 0 || start % window.stride[dim] != 0 || at >= window.output(dim)) return kOutside;
    output += at * scale;
    scale *= window.output(dim);
    input /= window.input[dim];
    tap /= window.kernel[dim];
  }
  return output;
}

}  // namespace vit
