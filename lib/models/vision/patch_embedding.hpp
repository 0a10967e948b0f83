#pragma once

#include "lib/models/vision/stem.hpp"

namespace vit {

// Images to a vector for each patch, through the stem if there is one. Token 0 is a blank for the class token.
// The convolutions are split as `conv_strategy` says, and the result is laid out as the residual stream.
class PatchEmbedding {
 public:
  struct Saved {
    Tensor image;  // cut into patches, or for a stem into pixels
    std::vector<StemLayer::Saved> stem;

    const Tensor& input_of(std::size_t layer) const { return layer == 0 ? image : stem[layer - 1].y; }
  };

  PatchEmbedding(Context& context, const Config& config);

  // The samples of a microbatch whose images this rank reads.
  Range images_of(Range samples) const { return context_.place.shard(samples, plans_.front().matmul.x.samples); }

  Tensor forward(const Pass& pass, Saved& saved) const;  // in f32 scratch
  void backward(const Pass& pass, const Saved& saved, const Tensor& dy) const;

 private:
  Tensor read_images(const Pass& pass) const;
  Tensor with_tokens(const Tensor& x, Index from, Index to) const;

  Context& context_;
  const Config& config_;
  std::vector<ConvPlan> plans_;
  std::vector<StemLayer> stem_;
  Linear projection_;
  Relayout onward_;
  Relayout back_;
};

}  // namespace vit
