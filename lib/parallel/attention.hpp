#pragma once

#include <memory>

#include "lib/parallel/context.hpp"

namespace vit {

// Attention's operands. If they are fused, both are one tensor, in which each key head's columns hold its Q, K and V.
// Otherwise the first holds the query heads, and the second K and V.
struct Projections {
  Tensor queries;
  Tensor keys;
};

// The tensor axes split the projections in whole samples and whole key heads, so attention needs no communication over
// them. `sep` splits the tokens, which does need some.
struct AttentionPlan {
  Layout layout;
  Index heads;  // key heads
  Index head_dim;
  Range tokens;
  Range queries;    // the tokens that attend, which are the first few or all
  Index group = 1;  // query heads for each key head
  bool causal = false;
  Index window = 0;

  // cuDNN needs one stride from query head to query head, so no K or V may lie between groups.
  bool is_fused() const { return queries == tokens && group == 1; }

  // Columns for each key head: of its query heads, and of the tensor that holds its K and V.
  Index query_width() const { return group * head_dim; }
  Index key_width() const { return (is_fused() ? query_width() : 0) + 2 * head_dim; }

  Qkv views(const Projections& all) const {
    return {{all.queries, 0, is_fused() ? key_width() : query_width()},
            {all.keys, key_width() - 2 * head_dim, key_width()},
            {all.keys, key_width() - head_dim, key_width()}};
  }
};

class SelfAttention : public Interface {
 public:
  struct Saved {
    Attention op;
    Tensor out;  // split as the projections are
  };

  SelfAttention(Context& context, AttentionPlan plan)
      : context_(context), plan_(std::move(plan)), sep_(context.groups.over({Axis::sep})) {}

  const AttentionPlan& plan() const { return plan_; }

  virtual bool saves_qkv() const = 0;  // whether the projections must last until backward
  virtual Saved forward(Range samples, const Projections& qkv, const Dropout& dropout, const Documents& documents,
                        Arena& tape) = 0;
  virtual Projections backward(const Saved& saved, const Tensor& d_out) = 0;  // takes its result from scratch

 protected:
  // This rank's samples and heads, before `sep` splits anything.
  AttentionShape shape_of(Range samples, const Documents& documents = {}) const {
    return {.samples = context_.place.shard(samples, plan_.layout.samples),
            .heads = context_.place.shard({0, plan_.heads}, plan_.layout.features),
            .queries = plan_.queries,
            .keys = plan_.tokens,
            .all_heads = plan_.heads,
            .all_tokens = plan_.tokens.size(),
            .head_dim = plan_.head_dim,
            .group = plan_.group,
            .causal = plan_.causal,
            .window = plan_.window,
            .documents = documents};
  }

  // Room for the gradient of what `op` reads.
  Projections take_like(const Attention& op, DType dtype) const {
    const Tensor keys = context_.scratch().take(op.qkv.k.tensor.rows, op.qkv.k.tensor.cols, dtype);
    return {plan_.is_fused() ? keys : context_.scratch().take(op.qkv.q.tensor.rows, op.qkv.q.tensor.cols, dtype), keys};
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

// The one that `parallel.sep_mode` names.
inline std::unique_ptr<SelfAttention> make_attention(Context& context, const AttentionPlan& plan) {
  return (context.parallel.sep_mode == SepMode::ring_attn ? make_ring_attention : make_all_to_all_attention)(context,
                                                                                                             plan);
}

}  // namespace vit
