#pragma once

#include "lib/models/vision/convolutions.hpp"
#include "lib/nn/layer.hpp"
#include "lib/parallel/relayout.hpp"

namespace vit {

// A layer of the convolutional stem, as in the Compact Convolutional Transformer: 3x3 convolution, ReLU and pooling.
class StemLayer {
 public:
  struct Saved {
    Tensor winners;
    Tensor y;  // as the next convolution takes it
  };

  StemLayer(Context& context, std::size_t number, StemInit init, const ConvPlan& own, const ConvPlan& next);

  Saved forward(const Pass& pass, const Tensor& x) const;

  // Takes dX from scratch, except in the first layer, where X is the image.
  Tensor backward(const Pass& pass, const Tensor& x, const Saved& saved, const Tensor& dy) const;

 private:
  Context& context_;
  bool first_;
  ConvGeometry pooling_;
  Range convolved_;  // the positions before pooling
  Range pooled_;
  Linear convolution_;
  Relayout onward_;
  Relayout back_;
};

}  // namespace vit
