#pragma once

#include "lib/nn/layer.hpp"
#include "lib/nn/stream.hpp"

namespace vit {

struct DropoutSpec {
  RandomStream random;
  double probability = 0;
};

// One place in the model where dropout is applied.
class DropoutSite {
 public:
  // At the end of a residual branch, `path` is stochastic depth, which drops whole samples.
  DropoutSite(Context& context, StreamShape stream, const DropoutSpec& elements, const DropoutSpec& path = {});

  Dropout during(const Pass& pass) const { return pass.training ? dropout_ : Dropout{}; }

  // to = dropout(from) + plus, on tensors that are laid out as the residual stream. Backward is the same operation.
  DropoutAdd operation(const Pass& pass, Range tokens, const Tensor& from, const Tensor& to,
                       const Tensor& plus = {}) const;

  // The epilogue that adds a branch to the stream.
  DropoutAdd add_to(const Pass& pass, Range tokens, const Tensor& stream) const {
    return operation(pass, tokens, {}, stream, stream);
  }

  // The gradient of a branch that was added to the stream, in the compute type.
  Tensor branch_gradient(const Pass& pass, Range tokens, const Tensor& d_stream) const;

  // The operation that gives that gradient, without its tensors. There is none if the stream's own gradient serves.
  std::optional<DropoutAdd> branch_gradient_operation(const Pass& pass, Range tokens) const;

  // The same into scratch, or an empty one.
  DropoutAdd branch_gradient_operation(const Pass& pass, Range tokens, const Tensor& d_stream) const;

 private:
  Context& context_;
  StreamShard stream_;
  Dropout dropout_;
  Dropout drop_path_;
};

}  // namespace vit
