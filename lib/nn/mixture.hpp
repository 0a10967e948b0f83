#pragma once

#include "lib/nn/dense.hpp"
#include "lib/nn/dropout.hpp"
#include "lib/parallel/experts.hpp"
#include "lib/parallel/norm.hpp"

namespace vit {

struct MixtureSpec {
  NormSpec norm;
  std::string name;                    // of the module, which has `gate` and `experts`
  std::array<const char*, 3> tensors;  // of an expert: its gate, up and down
  double deviation;
  Index experts;
  Index chosen;  // for each token
  Index width;   // of an expert
  bool normalises;
  double balancing;  // the factor of this layer's sum of f[e] P[e] in the loss
};

// A mixture of experts in place of an MLP: stream += the gated sum of the experts that a router chooses for
// norm(stream).
//
// Its statistic has each expert's share of the last step's tokens, f, and then that step's sum of f[e] P[e].
class MixtureBranch {
 public:
  struct Saved {
    Norm::Saved norm;
    ChooseExperts chosen;
    Experts::Saved experts;
  };

  MixtureBranch(Context& context, StreamShape stream, const MixtureSpec& spec);

  // As in MlpBranch.
  Saved activate(const Pass& pass, Range tokens, const Tensor& stream) const;
  void add_to(const Pass& pass, Range tokens, const Saved& saved, const Tensor& stream) const;
  std::optional<DropoutAdd> gradient_operation(const Pass& pass, Range tokens) const {
    return no_dropout_.branch_gradient_operation(pass, tokens);
  }
  void backward(const Pass& pass, Range tokens, const Saved& saved, const Tensor& d_stream,
                const DropoutAdd& next) const;

 private:
  Tensor routers_part(const Tensor& whole) const { return whole.col_range(router_.plan().x_features); }
  Tensor shares() const { return statistic_.value.col_range({0, spec_.experts}); }

  Context& context_;
  MixtureSpec spec_;
  Norm norm_;
  WholeRows rows_;
  Group& same_rows_;
  Linear router_;
  Experts experts_;
  const Parameter& statistic_;
  DropoutSite no_dropout_;
};

}  // namespace vit
