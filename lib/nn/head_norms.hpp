#pragma once

#include "lib/parallel/attention.hpp"
#include "lib/parallel/norm.hpp"

namespace vit {

// RMSNorm on each query head and each key head, in place in the result of the fused projection. All query heads share
// one gain, and all key heads another.
class HeadNorms {
 public:
  struct Saved {
    Tensor x_hat;  // the first query head of each key head, then the second, and so on, and last K
    Tensor inv_std;
  };

  HeadNorms(Context& context, const std::array<NormSpec, 2>& specs, const AttentionPlan& plan);  // for Q and K

  Saved forward(const Tensor& qkv, Arena& tape) const;
  void backward(const Saved& saved, const Tensor& d_qkv) const;

 private:
  Tensor heads(const Tensor& qkv, Index member) const;
  const Parameter& gain(Index member) const { return member < group_ ? query_gain_ : key_gain_; }

  Context& context_;
  Index group_;
  Index dim_;
  float eps_;
  const Parameter& query_gain_;
  const Parameter& key_gain_;
};

}  // namespace vit
