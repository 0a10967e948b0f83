#pragma once

#include <memory>

#include "lib/parallel/context.hpp"

namespace vit {

// The QKV that attention works on. The tensor axes split it in whole samples and whole heads, which needs no
// communication. `sep` splits its tokens, which does.
struct AttentionPlan {
  Layout layout;
  Index heads;
  Index head_dim;
  Range tokens;
  Range queries;  // all tokens, or only the first

  bool is_fused() const { return queries == tokens; }
};

// One tensor of [head, q/k/v, dim] if every token has a query, and otherwise [head, dim] and [head, k/v, dim].
struct Qkv {
  Tensor queries;
  Tensor keys;
};

class SelfAttention {
 public:
  struct Saved {
    Attention op;
    Tensor out;  // in the layout of QKV, for the queries
  };

  SelfAttention(Context& context, AttentionPlan plan)
      : context_(context), plan_(std::move(plan)), sep_(context.groups.over({Axis::sep})) {}
  SelfAttention(const SelfAttention&) = delete;
  SelfAttention& operator=(const SelfAttention&) = delete;
  virtual ~SelfAttention() = default;

  virtual bool saves_qkv() const = 0;  // whether it must last until backward
  virtual Saved forward(Range samples, const Qkv& qkv, const Dropout& dropout, Arena& tape) = 0;
  virtual Qkv backward(const Saved& saved, const Tensor& d_out) = 0;  // takes its result from scratch

 protected:
  // This rank's samples and heads, before `sep` splits anything.
  AttentionShape shape_of(Range samples) const {
    return {.samples = context_.place.shard(samples, plan_.layout.samples),
            .heads = context_.place.shard({0, plan_.heads}, plan_.layout.features),
            .queries = plan_.queries,
            .keys = plan_.tokens,
            .all_heads = plan_.heads,
            .all_tokens = plan_.tokens.size(),
            .head_dim = plan_.head_dim};
  }

  // Room for the gradient of what `op` reads.
  Qkv take_like(const Attention& op, DType dtype) const {
    const Tensor keys = context_.scratch().take(op.keys.rows, op.keys.cols, dtype);
    return {plan_.is_fused() ? keys : context_.scratch().take(op.queries.rows, op.queries.cols, dtype), keys};
  }

  Range share(Range whole, int member) const { return whole.share(sep_.size(), member); }

  Context& context_;
  AttentionPlan plan_;
  Group& sep_;
};

// Trades its share of the tokens for a share of the heads, and back. Without a `sep` axis it is plain attention.
std::unique_ptr<SelfAttention> make_all_to_all_attention(Context& context, const AttentionPlan& plan);

// Keeps its queries, and passes keys and values around the `sep` group.
std::unique_ptr<SelfAttention> make_ring_attention(Context& context, const AttentionPlan& plan);

}  // namespace vit
