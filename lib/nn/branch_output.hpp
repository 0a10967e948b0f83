#pragma once

#include "lib/nn/dense.hpp"
#include "lib/nn/dropout.hpp"

namespace vit {

// LayerScale, from Touvron et al.: a learned factor for each feature of a residual branch.
struct LayerScaleSpec {
  std::string name;
  double initial;
};

struct BranchOutputSpec {
  DenseSpec dense;
  std::optional<LayerScaleSpec> scale;
  DropoutSpec dropout;
  DropoutSpec drop_path;
};

// The end of a residual branch: stream += dropout(scale(dense(x))), where `dense` is the second matmul of a pair.
// The stream holds the given tokens of each sample.
class BranchOutput {
 public:
  struct Saved {
    Linear::Input x;
    Tensor unscaled;  // the matmul's result, which the scale's gradient needs
  };

  BranchOutput(Context& context, StreamShape stream, const BranchOutputSpec& spec, const Split& inputs);

  const MatmulPlan& plan() const { return dense_.plan(); }
  const DropoutSite& dropout() const { return dropout_; }

  // Forward has two parts, because backward needs only the first.
  Saved save(const Pass& pass, Range tokens, const Tensor& x) const;
  void add_to(const Pass& pass, Range tokens, const Saved& saved, const Tensor& stream) const;

  // Backward starts from the gradient of the branch, which the norm after it can write as it passes over d_stream.
  // This describes that operation.
  DropoutAdd gradient_operation(const Pass& pass, Range tokens, const Tensor& d_stream) const {
    return dropout_.branch_gradient_operation(pass, tokens, d_stream);
  }

  // Takes dX from scratch. `done` is that operation if it has run, and is otherwise empty.
  Tensor backward(const Pass& pass, Range tokens, const Saved& saved, const Tensor& d_stream, const DropoutAdd& done,
                  const Epilogue& epilogue = {}) const;

 private:
  Tensor scale_backward(const Saved& saved, const Tensor& d_branch) const;

  Context& context_;
  Linear dense_;
  const Parameter* scale_ = nullptr;
  DropoutSite dropout_;
};

}  // namespace vit
