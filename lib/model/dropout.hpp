#pragma once

#include "lib/model/pass.hpp"
#include "lib/model/stream.hpp"

namespace vit {

// One place in the model where dropout is applied.
class DropoutSite {
 public:
  DropoutSite(Context& context, const Config& config, double probability, Purpose purpose, Index layer);

  // The end of a residual branch, where stochastic depth drops whole samples too.
  static DropoutSite after_branch(Context& context, const Config& config, Purpose elements, Purpose path, Index layer);

  Dropout during(const Pass& pass) const { return pass.training ? dropout_ : Dropout{}; }

  // to = dropout(from) + plus, on tensors that are laid out as the residual stream. Backward is the same operation.
  Copy operation(const Pass& pass, Range tokens, const Tensor& from, const Tensor& to, const Tensor& plus = {}) const;

  // The epilogue that adds a branch to the stream.
  Copy add_to(const Pass& pass, Range tokens, const Tensor& stream) const {
    return operation(pass, tokens, {}, stream, stream);
  }

  // The gradient of a branch that was added to the stream, in the compute type.
  Tensor branch_gradient(const Pass& pass, Range tokens, const Tensor& d_stream) const;

  // The operation that gives that gradient, in scratch. It is left empty if the stream's own gradient serves.
  Copy branch_gradient_operation(const Pass& pass, Range tokens, const Tensor& d_stream) const;

 private:
  Context& context_;
  StreamShard stream_;
  Dropout dropout_;
  Dropout drop_path_;
};

}  // namespace vit
