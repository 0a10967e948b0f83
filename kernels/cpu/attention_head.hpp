#pragma once

#include "kernels/causal_mask.hpp"
#include "kernels/cpu/prefetcher.hpp"
#include "kernels/ops.hpp"

namespace vit::cpu {

// Where the rows and columns of one query head of one sample are, and those of its key head.
class AttentionHead {
 public:
  // `index` counts through [samples, key heads], and `member` through the query heads of that key head.
  AttentionHead(const AttentionShape& shape, Index index, Index member = 0)
      : shape_(&shape), sample_(index / shape.heads.size()), key_head_(index % shape.heads.size()), member_(member) {}

  Tensor q(const HeadView& view, Range queries) const {
    return columns(own_rows(view.tensor, shape_->queries).row_range(queries), view, member_);
  }
  Tensor k_or_v(const HeadView& view) const { return columns(own_rows(view.tensor, shape_->keys), view, 0); }
  Tensor out(const Tensor& all, Range queries) const { return q(as_view(all), queries); }
  float* log_sum_exp(const Tensor& all, Range queries) const {
    return all.row(sample_ * shape_->query_heads() + key_head_ * shape_->group + member_) + queries.begin;
  }

  // A tensor that is shaped as attention's output.
  HeadView as_view(const Tensor& all) const { return {all, 0, shape_->group * shape_->head_dim}; }

  // The first rows of this key head in each tensor behind the views. There are none past the last sample.
  Prefetcher::Tensors first_rows(std::initializer_list<HeadView> views) const {
    constexpr Index kFirstRows = 256;
    Prefetcher::Tensors found{};
    if (sample_ == shape_->samples.size()) return found;
    std::size_t count = 0;
    for (const HeadView& view : views) {
      const Index tokens = view.tensor.rows / shape_->samples.size();
      const Tensor rows = view.tensor.row_range({sample_ * tokens, sample_ * tokens + std::min(tokens, kFirstRows)})
                              .col_range(Range{key_head_, key_head_ + 1}.scaled(view.stride));
      if (count == 0 || found[count - 1].data != rows.data) found[count++] = rows;
    }
    return found;
  }

  Index first_key(Index query) const { return vit::first_key(*shape_, sample_, query); }

  // The global index of a query's score for this rank's first key, which keys its dropout.
  Index first_score(Index query) const {
    const AttentionShape& shape = *shape_;
    const Index key_head = (shape.samples.begin + sample_) * shape.all_heads + shape.heads.begin + key_head_;
    const Index row = (key_head * shape.group + member_) * shape.all_tokens + shape.queries.begin + query;
    return row * shape.all_tokens + shape.keys.begin;
  }

 private:
  Tensor own_rows(const Tensor& all, Range tokens) const {
    return all.row_range(Range{sample_, sample_ + 1}.scaled(tokens.size()));
  }
  Tensor columns(const Tensor& rows, const HeadView& view, Index member) const {
    const Index first = key_head_ * view.stride + view.offset + member * shape_->head_dim;
    return rows.col_range({first, first + shape_->head_dim});
  }

  const AttentionShape* shape_;
  Index sample_;
  Index key_head_;
  Index member_;
};

}  // namespace vit::cpu
