// Attention's operands as [samples, heads, tokens, dim], which is how both our kernels and cuDNN's take them.
#pragma once

#include "kernels/ops.hpp"

namespace vit::cuda {

struct Heads {
  Tensor first;  // [tokens, dim] of the first head of the first sample
  Index count = 0;
  Index head_stride = 0;  // in elements

  constexpr Index sample_stride() const { return first.rows * first.stride; }

  // `task` counts through [samples, heads].
  constexpr Tensor operator[](unsigned task) const {
    const auto heads = static_cast<unsigned>(count);
    Tensor head = first;
    head.data += (task / heads * sample_stride() + task % heads * head_stride) * size_of(first.dtype);
    return head;
  }
};

struct AttentionHeads {
  explicit AttentionHeads(const Attention& op)
      : shape(op.shape),
        dropout(op.dropout),
        log_sum_exp(op.log_sum_exp),
        q(part(op.queries, shape.queries, 3)),
        k(part(op.keys, shape.keys, 2)),
        v(part(op.keys, shape.keys, 1)),
        out(part(op.out, shape.queries, 1)) {}

  explicit AttentionHeads(const AttentionBackward& op) : AttentionHeads(op.forward) {
    d_out = part(op.d_out, shape.queries, 1);
    d_q = part(op.d_queries, shape.queries, 3);
    d_k = part(op.d_keys, shape.keys, 2);
    d_v = part(op.d_keys, shape.keys, 1);
  }

  bool is_backward() const { return d_out.first.given(); }
  constexpr Index tasks() const { return shape.samples.size() * shape.heads.size(); }

  // The attention of some tasks, which are whole samples or lie within one.
  AttentionHeads slice(Range some) const {
    AttentionHeads piece = *this;
    const Index sample = shape.samples.begin + some.begin / shape.heads.size();
    const Index head = shape.heads.begin + some.begin % shape.heads.size();
    piece.shape.samples = {sample, sample + ceil_div(some.size(), shape.heads.size())};
    piece.shape.heads = {head, head + std::min(some.size(), shape.heads.size())};
    piece.log_sum_exp = log_sum_exp.row_range(some);
    for (Heads* heads : {&piece.q, &piece.k, &piece.v, &piece.out, &piece.d_out, &piece.d_q, &piece.d_k, &piece.d_v}) {
      if (heads->first.given()) *heads = {(*heads)[some.begin], piece.shape.heads.size(), heads->head_stride};
    }
    return piece;
  }

  AttentionShape shape;
  Dropout dropout;
  Tensor log_sum_exp;
  Heads q, k, v, out;
  Heads d_out, d_q, d_k, d_v;  // in backward

 private:
  // Parts are counted from the end of a head's columns, since K and V may come without Q. Q is always first.
  Heads part(const Tensor& fused, Range tokens, Index from_end) const {
    const Index width = fused.cols / shape.heads.size();
    const Index begin = std::max<Index>(0, width - from_end * shape.head_dim);
    return {fused.row_range({0, tokens.size()}).col_range({begin, begin + shape.head_dim}), shape.heads.size(), width};
  }
};

}  // namespace vit::cuda
