#pragma once

#include <optional>

#include "lib/model/dropout.hpp"
#include "lib/parallel/attention.hpp"
#include "lib/parallel/linear.hpp"
#include "lib/parallel/norm.hpp"

namespace vit {

// A transformer block: stream += attention(norm(stream)), then stream += mlp(norm(stream)).
// Only the class token leaves the last block, so there the other tokens serve as keys and values and nothing else.
class Block {
 public:
  struct Saved {
    Norm::Saved attention_norm;
    Linear::Input qkv_input;
    SelfAttention::Saved attention;
    Linear::Input mixed;
    Norm::Saved mlp_norm;
    Linear::Input mlp_input;
    Tensor gelu;  // what its backward needs
    Linear::Input activation;
  };

  Block(Context& context, const Config& config, Index layer);

  Saved forward(const Pass& pass, const Tensor& stream) const;
  Saved recompute(const Pass& pass, const Tensor& stream) const;  // forward, as far as backward needs it
  void backward(const Pass& pass, const Saved& saved, const Tensor& d_stream) const;

 private:
  Context& context_;
  const ModelConfig& model_;
  std::string name_;
  StreamShard stream_;
  Range tokens_;
  Range kept_;  // the tokens whose result is used
  Norm attention_norm_;
  Linear qkv_;                   // without Q in the last block,
  std::optional<Linear> query_;  // which has this for the class token
  std::unique_ptr<SelfAttention> attention_;
  Linear attention_out_;
  Norm mlp_norm_;
  Linear up_;
  Linear down_;
  DropoutSite probability_dropout_;
  DropoutSite attention_dropout_;
  DropoutSite mlp_dropout_;
};

}  // namespace vit
