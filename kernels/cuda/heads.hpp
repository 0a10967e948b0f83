// Attention's operands as [samples, heads, tokens, dim], which is how both our kernels and cuDNN's take them.
#pragma once

#include "kernels/ops.hpp"

namespace vit::cuda {

struct Heads {
  Tensor first;           // [tokens, dim] of the first head of the first sample
  Index count = 0;        // of key heads
  Index head_stride = 0;  // from one key head to the next, in elements
  Index group = 1;        // how many heads lie side by side for each key head

  constexpr Index sample_stride() const { return first.rows * first.stride; }

  // `task` counts through [samples, key heads, group].
  constexpr Tensor operator[](unsigned task) const {
    const auto heads = static_cast<unsigned>(count);
    const auto members = static_cast<unsigned>(group);
    const unsigned key_head = task / members;
    Tensor head = first;
    head.data += (key_head / heads * sample_stride() + key_head % heads * head_stride + task % members * first.cols) *
                 size_of(first.dtype);
    return head;
  }
};

struct AttentionHeads {
  explicit AttentionHeads(const Attention& op)
      : shape(op.shape),
        dropout(op.dropout),
        log_sum_exp(op.log_sum_exp),
        q(of_queries(op.qkv.q)),
        k(of_keys(op.qkv.k)),
        v(of_keys(op.qkv.v)),
        out(of_output(op.out)) {}

  explicit AttentionHeads(const AttentionBackward& op) : AttentionHeads(op.forward) {
    d_out = of_output(op.d_out);
    d_q = of_queries(op.d_qkv.q);
    d_k = of_keys(op.d_qkv.k);
    d_v = of_keys(op.d_qkv.v);
  }

  bool is_backward() const { return d_out.first.given(); }

  // A task is one key head of one sample, with its query heads.
  constexpr Index tasks() const { return shape.samples.size() * shape.heads.size(); }

  // The attention of some tasks, which are whole samples or lie within one.
  AttentionHeads slice(Range some) const {
    AttentionHeads piece = *this;
    const Index sample = shape.samples.begin + some.begin / shape.heads.size();
    const Index head = shape.heads.begin + some.begin % shape.heads.size();
    piece.shape.samples = {sample, sample + ceil_div(some.size(), shape.heads.size())};
    piece.shape.heads = {head, head + std::min(some.size(), shape.heads.size())};
    piece.log_sum_exp = log_sum_exp.row_range(some.scaled(shape.group));
    for (Heads* heads : {&piece.q, &piece.k, &piece.v, &piece.out, &piece.d_out, &piece.d_q, &piece.d_k, &piece.d_v}) {
      if (!heads->first.given()) continue;
      heads->first = (*heads)[some.begin * heads->group];
      heads->count = piece.shape.heads.size();
    }
    return piece;
  }

  // The attention of one task between some of its queries and some of its keys, which are counted from its first.
  AttentionHeads tile(Range queries, Range keys) const {
    AttentionHeads piece = *this;
    piece.shape.queries = {shape.queries.begin + queries.begin, shape.queries.begin + queries.end};
    piece.shape.keys = {shape.keys.begin + keys.begin, shape.keys.begin + keys.end};
    piece.log_sum_exp = log_sum_exp.col_range(queries);
    for (Heads* heads : {&piece.q, &piece.out, &piece.d_out, &piece.d_q}) {
      if (heads->first.given()) heads->first = heads->first.row_range(queries);
    }
    for (Heads* heads : {&piece.k, &piece.v, &piece.d_k, &piece.d_v}) {
      if (heads->first.given()) heads->first = heads->first.row_range(keys);
    }
    return piece;
  }

  AttentionShape shape;
  Dropout dropout;
  Tensor log_sum_exp;
  Heads q, k, v, out;
  Heads d_out, d_q, d_k, d_v;  // in backward

 private:
  Heads heads_in(const HeadView& view, Range tokens, Index group) const {
    const Tensor first =
        view.tensor.row_range({0, tokens.size()}).col_range({view.offset, view.offset + shape.head_dim});
    return {first, shape.heads.size(), view.stride, group};
  }
  Heads of_queries(const HeadView& view) const { return heads_in(view, shape.queries, shape.group); }
  Heads of_keys(const HeadView& view) const { return heads_in(view, shape.keys, 1); }
  Heads of_output(const Tensor& all) const { return of_queries({all, 0, shape.group * shape.head_dim}); }
};

}  // namespace vit::cuda
