#pragma once

#include "kernels/ops.hpp"

namespace vit::cpu {

// One head of one sample, and where its rows and columns are.
class AttentionHead {
 public:
  AttentionHead(const AttentionShape& shape, Index task)
      : shape_(shape), sample_(task / shape.heads.size()), head_(task % shape.heads.size()) {}

  Tensor q(const Tensor& fused, Range block) const { return part(query_rows(fused, block), parts(fused) * head_); }
  Tensor k(const Tensor& fused) const { return part(key_rows(fused), parts(fused) * (head_ + 1) - 2); }
  Tensor v(const Tensor& fused) const { return part(key_rows(fused), parts(fused) * (head_ + 1) - 1); }
  Tensor out(const Tensor& all, Range block) const { return part(query_rows(all, block), head_); }
  float* log_sum_exp(const Tensor& all, Range block) const {
    return all.row(sample_ * shape_.heads.size() + head_) + block.begin;
  }

  // The first rows of this head in a tensor that has `tokens` for each sample. There are none past the last task.
  Tensor start_of(const Tensor& by_head, Range tokens) const {
    constexpr Index kFirstRows = 256;
    if (sample_ == shape_.samples.size()) return {};
    const Index first = sample_ * tokens.size();
    return by_head.row_range({first, first + std::min(tokens.size(), kFirstRows)})
        .col_range(Range{head_, head_ + 1}.scaled(by_head.cols / shape_.heads.size()));
  }

  // The global index of a query's score for this rank's first key, which keys its dropout.
  Index first_score(Index query) const {
    const Index head = (shape_.samples.begin + sample_) * shape_.all_heads + shape_.heads.begin + head_;
    return (head * shape_.all_tokens + shape_.queries.begin + query) * shape_.all_tokens + shape_.keys.begin;
  }

 private:
  Index parts(const Tensor& fused) const { return fused.cols / (shape_.heads.size() * shape_.head_dim); }
  Tensor query_rows(const Tensor& all, Range block) const {
    return all.row_range(Range{sample_, sample_ + 1}.scaled(shape_.queries.size())).row_range(block);
  }
  Tensor key_rows(const Tensor& all) const {
    return all.row_range(Range{sample_, sample_ + 1}.scaled(shape_.keys.size()));
  }
  Tensor part(const Tensor& rows, Index i) const { return rows.col_range(Range{i, i + 1}.scaled(shape_.head_dim)); }

  const AttentionShape& shape_;
  Index sample_;
  Index head_;
};

}  // namespace vit::cpu
