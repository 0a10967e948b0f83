#pragma once

#include "lib/nn/dense.hpp"
#include "lib/nn/dropout.hpp"
#include "lib/parallel/attention.hpp"
#include "lib/parallel/norm.hpp"

namespace vit {

struct AttentionSpec {
  NormSpec norm;
  DenseSpec qkv;  // each key head's columns hold its query heads, then K, and then V
  DenseSpec out;
  Index key_heads;
  Index group = 1;  // query heads for each key head
  Index head_dim;
  bool causal = false;
  std::vector<double> rope_frequencies;  // with a rotary embedding: each pair's angle for each position, in radians
  DropoutSpec probability_dropout;
  DropoutSpec dropout;
  DropoutSpec drop_path;
};

// stream += dropout(out(attention(qkv(norm(stream))))).
class AttentionBranch {
 public:
  struct Saved {
    Norm::Saved norm;
    Linear::Input input;
    SelfAttention::Saved attention;
    Linear::Input mixed;
  };

  AttentionBranch(Context& context, StreamShape stream, const AttentionSpec& spec);

  Saved forward(const Pass& pass, const Tensor& stream) const;

  // Backward starts from the gradient of the branch, which the norm after it can write as it passes over d_stream.
  // `gradient_operation` describes that, and `backward` takes the operation once it has run.
  Copy gradient_operation(const Pass& pass, const Tensor& d_stream) const {
    return dropout_.branch_gradient_operation(pass, tokens_, d_stream);
  }
  void backward(const Pass& pass, const Saved& saved, const Copy& gradient, const Tensor& d_stream) const;

 private:
  void rotate(const Tensor& qkv, bool inverse) const;

  Context& context_;
  Range tokens_;
  Norm norm_;
  Linear qkv_;
  std::unique_ptr<SelfAttention> attention_;
  Linear out_;
  DropoutSite probability_dropout_;
  DropoutSite dropout_;
  Rope rope_;  // without its operand, and without angles if there is no rotary embedding
};

}  // namespace vit
