#pragma once

#include <vector>

#include "kernels/range.hpp"

namespace vit {

// Of a matrix in host memory, whose shape is given.
inline std::vector<float> transpose(const std::vector<float>& matrix, Index rows, Index cols) {
  constexpr Index kBand = 16;  // rows at a time, so that each cache line is written once
  std::vector<float> result(matrix.size());
  for (Index band = 0; band < rows; band += kBand) {
    for (Index c = 0; c < cols; ++c) {
      for (Index r = band; r < std::min(rows, band + kBand); ++r) result[c * rows + r] = matrix[r * cols + c];
    }
  }
  return result;
}

}  // namespace vit
