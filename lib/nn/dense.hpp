// Declares the parameters of a linear layer or a convolution.
#pragma once

#include "lib/parallel/linear.hpp"

namespace vit {

struct DenseSpec {
  std::string name;  // its parameters add .weight and .bias to it, and so do the tensors in `hub`
  double deviation;  // of the initial weight. The bias starts at zero
  bool bias = true;
  HubLayout hub;
  bool in_head = false;
  FixedElements fixed;  // of the initial weight
};

Linear make_dense(Context& context, const DenseSpec& spec, const MatmulPlan& plan,
                  const std::optional<ConvGeometry>& window = {});

// One matmul of a pair, split as the tensor mode says.
Linear make_dense(Context& context, const DenseSpec& spec, Half half, const Split& k, const Split& n);

}  // namespace vit
