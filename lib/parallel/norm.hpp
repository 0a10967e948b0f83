#pragma once

#include <string>

#include "lib/parallel/context.hpp"

namespace vit {

struct NormSpec {
  std::string name;  // its parameters add .weight and .bias to it
  double eps;
  NormKind kind = NormKind::layer;  // RMSNorm has no bias
};

// LayerNorm or RMSNorm over features that may be split.
class Norm {
 public:
  struct Saved {
    Tensor x_hat;
    Tensor inv_std;
    Tensor y;  // in the compute type
  };

  Norm(Context& context, const NormSpec& spec, const Layout& layout, Index features);

  bool is_frozen() const { return gain_.spec.training.frozen; }

  Saved forward(const Tensor& x, Arena& tape) const;

  // Adds to dx. In the same pass, `branch` can read the new dx: see LayerNormBackward.
  void backward(const Saved& saved, const Tensor& dy, const Tensor& dx, const DropoutAdd& branch = {}) const;

 private:
  Context& context_;
  const Parameter& gain_;
  const Parameter* bias_;
  Group& features_;
  float eps_;
  NormKind kind_;
};

}  // namespace vit
