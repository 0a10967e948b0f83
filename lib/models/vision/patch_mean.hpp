#pragma once

#include "lib/nn/layer.hpp"
#include "lib/nn/stream.hpp"

namespace vit {

// Each sample's mean over its patches, whose tokens may be split. The result has the rows that the class token has.
class PatchMean {
 public:
  PatchMean(Context& context, StreamShape stream);

  Tensor forward(const Pass& pass, const Tensor& x) const;  // on the tape, in the compute type

  // Writes the patches' rows of dx, which is laid out as the stream.
  void backward(const Pass& pass, const Tensor& d_mean, const Tensor& dx) const;

 private:
  Tensor zeros_for(const Pass& pass) const;  // a row for each of this rank's samples, in f32 scratch
  Tensor patches_of(const Tensor& x, Index sample) const;

  Context& context_;
  StreamShard stream_;
  Group& holders_;  // of a sample's tokens
  Range tokens_;    // this rank's
  float share_;     // of one patch
};

}  // namespace vit
