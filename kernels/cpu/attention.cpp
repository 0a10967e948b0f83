// Attention, one head at a time. Its operands are f32 tiles that stay in cache, and scores exist only there, for one
// block of queries. Backward computes them again from each row's log-sum-exp.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cpp"
#include <hwy/foreach_target.h>  // compiles the rest of this file once for each instruction set

#include <cmath>
#include <limits>

#include "kernels/cpu/simd-inl.hpp"
#include "kernels/cpu/small_product-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace vit::cpu::HWY_NAMESPACE {
namespace {

constexpr Index kQueryBlock = 72;  // a multiple of most register tiles' heights, and room for 65 tokens at once

// One head of one sample, and where its rows and columns are.
class Head {
 public:
  Head(const AttentionShape& shape, Index task)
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
    if (sample_ == shape_.samples.size()) return {};
    const Index first = sample_ * tokens.size();
    return by_head.row_range({first, first + std::min(tokens.size(), kQueryBlock)})
        .col_range(Range{head_, head_ + 1}.scaled(by_head.cols / shape_.heads.size()));
  }

  // For one query. Its last vector may reach past the keys, where the scores are padding.
  HWY_INLINE Mask mask(const Dropout& dropout, Index query) const {
    const Index head = (shape_.samples.begin + sample_) * shape_.all_heads + shape_.heads.begin + head_;
    const Index row = head * shape_.all_tokens + shape_.queries.begin + query;
    return {dropout, row * shape_.all_tokens + shape_.keys.begin, round_up(shape_.keys.size(), kLanes)};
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

// An f32 matrix whose rows are padded to whole vectors. A tensor that is one already stands for itself.
class Tile {
 public:
  Tensor blank(Index rows, Index cols) { return workspace_.matrix(rows, round_up(cols, kLanes)); }

  Tensor view(const Tensor& from) { return suits(from) ? from : copy(from); }

  // For the second operand of a product, which is read many times: a wide tensor's rows share few cache sets.
  Tensor copy(const Tensor& from, float scale = 1) {
    const Tensor tile = padded(from.rows, from.cols);
    transfer(from, tile, scale);
    return tile;
  }

  // The transpose of the first `cols` columns of another tile.
  Tensor transpose(const Tensor& from, Index cols) {
    const Tensor tile = padded(cols, from.rows);
    cpu::transpose(from.col_range({0, cols}), tile, {0, from.rows});
    return tile;
  }

  // Where to compute a result that `store` then puts into `to`.
  Tensor result_for(const Tensor& to) { return suits(to) ? to : blank(to.rows, to.cols); }

  static void store(const Tensor& result, const Tensor& to) {
    if (!suits(to)) transfer(result, to, 1);
  }

 private:
  static bool suits(const Tensor& tensor) { return tensor.dtype == DType::f32 && tensor.cols % kLanes == 0; }

  Tensor padded(Index rows, Index cols) {
    const Tensor tile = blank(rows, cols);
    if (tile.cols != cols) {
      for (Index r = 0; r < rows; ++r) hn::StoreU(hn::Zero(Wide{}), Wide{}, tile.row(r) + tile.cols - kLanes);
    }
    return tile;
  }

  static void transfer(const Tensor& from, const Tensor& to, float scale) {
    const Index cols = std::min(from.cols, to.cols);
    const Row source(from, 0);
    const Row target(to, 0);
    for (Index left = from.rows, in = 0, out = 0; left > 0; --left, in += from.stride, out += to.stride)
      for_lanes(cols, [&](auto d, Index i)
                          HWY_ATTR { target.store(d, out + i, source.load(d, in + i) * hn::Set(d, scale)); });
  }

  Workspace workspace_;
};

struct Tiles {
  Tile q, scaled_q, k, v, k_transposed, v_transposed, padding, scores, out, d_out, d_scores, d_k, d_v;
};
thread_local Tiles tiles;

// A row to add to the scores, which gives no weight to those past the last key.
const float* padding_after(Index keys) {
  const Tensor padding = tiles.padding.blank(1, keys);
  std::fill(std::fill_n(padding.row(0), keys, 0.0F), padding.row(0) + padding.cols, kNoScore);
  return padding.row(0);
}

Tensor score(const Tensor& q, const Tensor& k_transposed, const float* padding, Prefetcher& ahead) {
  const Tensor scores = tiles.scores.blank(q.rows, k_transposed.cols);
  multiply_small<false>({.a = q, .b = k_transposed, .out = scores, .ahead = ahead, .bias = padding});
  return scores;
}

float scale_of(const AttentionShape& shape) { return 1 / std::sqrt(static_cast<float>(shape.head_dim)); }

// Turns scores into probabilities with dropout, in place.
void softmax(const Attention& op, const Head& head, Range block, const Tensor& scores, Prefetcher& ahead) {
  float* log_sum_exp = head.log_sum_exp(op.log_sum_exp, block);
  const Wide d;
  const Index cols = scores.cols;

  std::array<float, kQueryBlock> max;  // the passes are apart so that one row's reduction overlaps the next row's
  std::array<float, kQueryBlock> sum;
  for (Index r = 0; r < scores.rows; ++r) {
    const float* row = scores.row(r);
    Vec most = hn::LoadU(d, row);
    for (Index i = kLanes; i < cols; i += kLanes) most = hn::Max(most, hn::LoadU(d, row + i));
    max[r] = hn::GetLane(hn::MaxOfLanes(d, most));
  }
  for (Index r = 0; r < scores.rows; ++r) {
    ahead.step();
    float* row = scores.row(r);
    Vec total = hn::Zero(d);
    for (Index i = 0; i < cols; i += kLanes) {
      const Vec weight = exp(d, hn::LoadU(d, row + i) - hn::Set(d, max[r]));
      total = total + weight;
      hn::StoreU(weight, d, row + i);
    }
    sum[r] = sum_of(total);
  }
  for (Index r = 0; r < scores.rows; ++r) {
    float* row = scores.row(r);
    log_sum_exp[r] = max[r] + std::log(sum[r]);
    const Vec share = hn::Set(d, 1 / sum[r]);
    const Mask mask = head.mask(op.dropout, block.begin + r);
    for (Index i = 0; i < cols; i += kLanes) hn::StoreU(mask.apply(d, i, hn::LoadU(d, row + i) * share), d, row + i);
  }
}

void attention(const Attention& op, Range tasks) {
  const AttentionShape& shape = op.shape;
  const float* padding = padding_after(shape.keys.size());
  for (Index task = tasks.begin; task < tasks.end; ++task) {
    const Head head(shape, task);
    const Tensor k = tiles.k.copy(head.k(op.keys), scale_of(shape));
    const Tensor k_transposed = tiles.k_transposed.transpose(k, shape.head_dim);
    const Tensor v = tiles.v.copy(head.v(op.keys));
    const Head next(shape, task + 1);
    Prefetcher::Tensors wanted{next.start_of(op.keys, shape.keys), next.start_of(op.out, shape.queries)};
    Prefetcher ahead(wanted);
    for (Index first = 0; first < shape.queries.size(); first += kQueryBlock) {
      const Range block{first, std::min(first + kQueryBlock, shape.queries.size())};
      const Tensor scores = score(tiles.q.view(head.q(op.queries, block)), k_transposed, padding, ahead);
      softmax(op, head, block, scores, ahead);
      const Tensor out = tiles.out.result_for(head.out(op.out, block));
      multiply_small<false>({scores, v, out, ahead});
      Tile::store(out, head.out(op.out, block));
    }
  }
}

// Each result is weighted by its keys' share of the softmax's denominator.
void merge_attention(const MergeAttention& op, Range rows) {
  const Index dim = op.head_dim;
  const Index heads = op.out.cols / dim;
  const Index queries = op.log_sum_exp.cols;
  for (Index r = rows.begin; r < rows.end; ++r) {
    for (Index head = 0; head < heads; ++head) {
      const Index task = r / queries * heads + head;
      float& log_sum_exp = op.log_sum_exp.row(task)[r % queries];
      const MergedScores merged = merge_scores(log_sum_exp, op.more_log_sum_exp.row(task)[r % queries]);
      log_sum_exp = merged.log_sum_exp;
      float* out = op.out.row(r) + head * dim;
      const Row more_out(op.more_out.col_range(Range{head, head + 1}.scaled(dim)), r);
      for_lanes(dim, [&](auto d, Index i) HWY_ATTR {
        const auto so_far = hn::LoadU(d, out + i);
        hn::StoreU(hn::MulAdd(more_out.load(d, i) - so_far, hn::Set(d, merged.share), so_far), d, out + i);
      });
    }
  }
}

// With P the probabilities and D the dropout: dV = D(P)' dO, dS = P (D(dO V') - rowsum(dO O)), dQ = dS K, dK = dS' Q.
void attention_backward(const AttentionBackward& op, Range tasks) {
  const Wide d;
  const Attention& forward = op.forward;
  const AttentionShape& shape = forward.shape;
  const Index dim = shape.head_dim;
  const float scale = scale_of(shape);
  const float* padding = padding_after(shape.keys.size());
  for (Index task = tasks.begin; task < tasks.end; ++task) {
    const Head head(shape, task);
    const Tensor k = tiles.k.copy(head.k(forward.keys), scale);
    const Tensor k_transposed = tiles.k_transposed.transpose(k, dim);
    const Tensor v_transposed = tiles.v_transposed.transpose(tiles.v.view(head.v(forward.keys)), dim);
    const Tensor d_k = tiles.d_k.result_for(head.k(op.d_keys));
    const Tensor d_v = tiles.d_v.result_for(head.v(op.d_keys));
    const Head next(shape, task + 1);
    Prefetcher::Tensors wanted{next.start_of(forward.keys, shape.keys), next.start_of(forward.out, shape.queries),
                               next.start_of(op.d_out, shape.queries), next.start_of(op.d_keys, shape.keys)};
    Prefetcher ahead(wanted);
    for (Index first = 0; first < shape.queries.size(); first += kQueryBlock) {
      const Range block{first, std::min(first + kQueryBlock, shape.queries.size())};
      const Tensor q = tiles.q.view(head.q(forward.queries, block));
      const Tensor out = tiles.out.view(head.out(forward.out, block));
      const Tensor d_out = tiles.d_out.copy(head.out(op.d_out, block));
      const float* log_sum_exp = head.log_sum_exp(forward.log_sum_exp, block);
      const Tensor scores = score(q, k_transposed, padding, ahead);
      const Tensor d_scores = tiles.d_scores.blank(block.size(), k.rows);
      multiply_small<false>({d_out, v_transposed, d_scores, ahead});

      for (Index r = 0; r < block.size(); ++r) {
        ahead.step();
        const Mask mask = head.mask(forward.dropout, block.begin + r);
        const Vec expected = hn::Set(d, sum_lanes(out.cols, [&](auto lanes, Index i) HWY_ATTR {
                                       return hn::LoadU(lanes, out.row(r) + i) * hn::LoadU(lanes, d_out.row(r) + i);
                                     }));
        const Vec shift = hn::Set(d, log_sum_exp[r]);
        float* row = scores.row(r);
        float* d_row = d_scores.row(r);
        for (Index i = 0; i < scores.cols; i += kLanes) {
          const Vec probability = exp(d, hn::LoadU(d, row + i) - shift);
          const Vec kept = mask.apply(d, i, probability);
          hn::StoreU(kept, d, row + i);
          hn::StoreU(kept * hn::LoadU(d, d_row + i) - probability * expected, d, d_row + i);
        }
      }

      multiply_small<true>({.a = scores, .b = d_out, .out = d_v, .ahead = ahead, .accumulate = first > 0});
      const Tensor scaled_q = tiles.scaled_q.copy(q, scale);
      multiply_small<true>({.a = d_scores, .b = scaled_q, .out = d_k, .ahead = ahead, .accumulate = first > 0});
      const Tensor d_q = tiles.out.result_for(head.q(op.d_queries, block));  // that tile is free now
      multiply_small<false>({d_scores, k, d_q, ahead});
      Tile::store(d_q, head.q(op.d_queries, block));
    }
    Tile::store(d_k, head.k(op.d_keys));
    Tile::store(d_v, head.v(op.d_keys));
  }
}

}  // namespace
}  // namespace vit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vit::cpu {

HWY_EXPORT(attention);
HWY_EXPORT(merge_attention);
HWY_EXPORT(attention_backward);

void attention(const Attention& op, Range tasks) { HWY_DYNAMIC_DISPATCH(attention)(op, tasks); }
void merge_attention(const MergeAttention& op, Range rows) { HWY_DYNAMIC_DISPATCH(merge_attention)(op, rows); }
void attention_backward(const AttentionBackward& op, Range tasks) {
  HWY_DYNAMIC_DISPATCH(attention_backward)(op, tasks);
}

}  // namespace vit::cpu
#endif
