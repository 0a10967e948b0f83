#pragma once

#include "kernels/tensor.hpp"
#include "lib/mesh/mesh.hpp"

namespace vit {

// The rows of an activation: these tokens of each of these samples.
struct Rows {
  Range samples;  // positions in the global batch
  Range tokens;

  Index size() const { return samples.size() * tokens.size(); }
};

// The size of one sample in the residual stream.
struct StreamShape {
  Index tokens;
  Index features;
};

// The axes that split an activation, within one data-parallel replica.
struct Layout {
  Axes samples;
  Axes tokens;
  Axes features;

  Axes row_axes() const { return samples + tokens; }
  Rows shard(const Place& place, const Rows& rows) const {
    return {place.shard(rows.samples, samples), place.shard(rows.tokens, tokens)};
  }
};

// A dense activation with one row for each sample, so that a range of tokens is a range of columns.
inline Tensor by_sample(const Tensor& x, const Rows& rows) {
  return x.reshaped(rows.samples.size(), rows.tokens.size() * x.cols);
}

}  // namespace vit
