#pragma once

#include "lib/nn/branch_output.hpp"
#include "lib/parallel/norm.hpp"

namespace vit {

struct MlpSpec {
  NormSpec norm;
  DenseSpec up;
  BranchOutputSpec down;
  Index width;
  std::optional<GeluForm> gelu;  // without one it is SwiGLU, and the columns of `up` alternate between gate and value
};

// stream += down(activation(up(norm(stream)))). `stream` holds the given tokens of each sample.
class MlpBranch {
 public:
  struct Saved {
    Norm::Saved norm;
    Linear::Input input;
    Tensor hidden;  // what the activation's backward needs
    BranchOutput::Saved down;
  };

  MlpBranch(Context& context, StreamShape stream, const MlpSpec& spec);

  // Forward has two parts, because backward needs only the first.
  Saved activate(const Pass& pass, Range tokens, const Tensor& stream) const;
  void add_to(const Pass& pass, Range tokens, const Saved& saved, const Tensor& stream) const {
    down_.add_to(pass, tokens, saved.down, stream);
  }

  std::optional<DropoutAdd> gradient_operation(const Pass& pass, Range tokens) const {  // as in Layer
    return down_.dropout().branch_gradient_operation(pass, tokens);
  }

  // `next` reads the new d_stream in the same pass over memory: see LayerNormBackward::branch.
  void backward(const Pass& pass, Range tokens, const Saved& saved, const Tensor& d_stream,
                const DropoutAdd& next) const;

 private:
  Tensor backward_to_hidden(const Pass& pass, Range tokens, const Saved& saved, const Tensor& d_stream) const;

  Context& context_;
  std::optional<GeluForm> gelu_;
  Norm norm_;
  Linear up_;
  BranchOutput down_;
};

}  // namespace vit
