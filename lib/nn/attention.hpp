#pragma once

#include "lib/nn/branch_output.hpp"
#include "lib/nn/head_norms.hpp"
#include "lib/parallel/attention.hpp"
#include "lib/parallel/norm.hpp"

namespace vit {

struct AttentionSpec {
  NormSpec norm;
  DenseSpec qkv;  // each key head's columns hold its query heads, then K, and then V
  BranchOutputSpec out;
  Index key_heads;
  Index group = 1;  // query heads for each key head; more than one needs a rotary embedding
  Index head_dim;
  bool causal = false;
  Index window = 0;  // as in AttentionShape
  std::optional<std::array<NormSpec, 2>> head_norms;
  std::vector<double> rope_frequencies;  // with a rotary embedding: each pair's angle for each position, in radians
  double rope_scale = 1;                 // which multiplies Q and K
  DropoutSpec probability_dropout;
};

// stream += out(attention(qkv(norm(stream)))).
class AttentionBranch {
 public:
  struct Saved {
    Norm::Saved norm;
    Linear::Input input;
    HeadNorms::Saved head_norms;
    SelfAttention::Saved attention;
    BranchOutput::Saved out;
  };

  AttentionBranch(Context& context, StreamShape stream, const AttentionSpec& spec);

  Saved forward(const Pass& pass, const Tensor& stream) const;

  // See BranchOutput. `backward` takes the operation once it has run.
  DropoutAdd gradient_operation(const Pass& pass, const Tensor& d_stream) const {
    return out_.gradient_operation(pass, tokens_, d_stream);
  }
  void backward(const Pass& pass, const Saved& saved, const DropoutAdd& gradient, const Tensor& d_stream) const;

 private:
  void rotate(const Tensor& qkv, const Projections& operands, bool inverse) const;

  Context& context_;
  Range tokens_;
  Norm norm_;
  Linear qkv_;
  std::unique_ptr<SelfAttention> attention_;
  std::optional<HeadNorms> head_norms_;
  BranchOutput out_;
  DropoutSite probability_dropout_;
  Tensor angles_;  // of the rotary embedding, if there is one
};

}  // namespace vit
