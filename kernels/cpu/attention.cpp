// Attention, one head at a time. Scores exist only in cache, for one block of keys and queries, and backward computes
// them again from each query's log-sum-exp. They are stored [keys, queries]: a lane then belongs to one query, and the
// softmax never adds across a vector.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cpp"
#include <hwy/foreach_target.h>  // compiles the rest of this file once for each instruction set

#include <hwy/contrib/math/math-inl.h>

#include <cmath>

#include "kernels/cpu/attention_head.hpp"
#include "kernels/cpu/simd-inl.hpp"
#include "kernels/cpu/tiles.hpp"

HWY_BEFORE_NAMESPACE();
namespace vit::cpu::HWY_NAMESPACE {
namespace {

constexpr Index kQueryBlock = 80;   // the widest tile
constexpr Index kKeyBlock = 128;    // so that a block of scores is about as large as the first-level cache
constexpr Index kKeysPerFetch = 4;  // the matmuls alone take too few steps to fetch the next head

using PerQuery = std::array<float, kQueryBlock>;

struct Workspaces {
  Workspace k, v, k_packed, v_packed, q_packed, d_out_packed, q_transposed, d_out_transposed, last_q, last_d_out;
  Workspace scores, d_scores, weights, d_weights, pairs, factors, factors_transposed, out, d_k, d_v;
};
thread_local Workspaces workspaces;

Tensor padded(Workspace& home, Index rows, Index cols, DType dtype = DType::f32) {
  return {home.matrix(rows, round_up(cols, kLanes)).data, dtype, rows, round_up(cols, kLanes)};
}

// Blocks of about equal size that cover `count`, and begin at multiples of `unit`.
template <class Visit>
HWY_INLINE void for_blocks(Index count, Index most, Index unit, const Visit& visit) {
  const Index blocks = ceil_div(count, most);
  for (Index i = 0; i < blocks; ++i)
    visit(Range{0, count}.overlap(Range{0, ceil_div(count, unit)}.share(blocks, i).scaled(unit)));
}

// to = from, with each row times its factor, if there are any.
void store_rows(const Tensor& from, const Tensor& to, const float* factors = nullptr) {
  const Index cols = to.cols;
  const float* source = from.row(0);
  Row target(to, 0);
  for (Index r = 0, rows = to.rows, stride = from.stride; r < rows; ++r, source += stride, target.next()) {
    const float factor = factors != nullptr ? factors[r] : 1;
    for_lanes(cols,
              [&](auto d, Index i) HWY_ATTR { target.store(d, i, hn::LoadU(d, source + i) * hn::Set(d, factor)); });
  }
}

// What forward and backward share.
class HeadMath {
 protected:
  HeadMath(const Attention& op, const AttentionHead& head, DType word, Prefetcher& ahead)
      : op_(op), head_(head), word_(word), ahead_(ahead) {}

  // [tokens, dim] as the second operand of a matmul that sums over the tokens,
  Tensor packed(const Tensor& from, Workspace& home) const {
    const Tensor words = padded(home, words_for(from.rows, word_), from.cols);
    pack(from, word_, words);
    return words;
  }

  // and as that of one that sums over dim. A class token often leaves one query over after the whole vectors. It would
  // cost as much as a vector of them, so it stays a row.
  struct Queries {
    Tensor transposed;
    Tensor last;  // optional
  };

  Queries by_query(const Tensor& from, Workspace& home, Workspace& last_home) const {
    const Index words = words_for(from.cols, word_);
    const Index rows = from.rows - (from.rows % kLanes == 1 && words % kLanes == 0 ? 1 : 0);
    const Tensor transposed = padded(home, words, rows);
    pack_transposed(from.row_range({0, rows}), word_, transposed);
    return {transposed,
            rows < from.rows ? words_along_rows(from.row_range({rows, from.rows}), word_, last_home) : Tensor{}};
  }

  // [keys, queries]: each key's row of `by_key` times each query's.
  Tensor dot_products(const Tensor& by_key, Range keys, const Queries& queries, Workspace& home) const {
    const Index cols = queries.transposed.cols;
    const Tensor dots = padded(home, keys.size(), cols + queries.last.rows);
    multiply_tiles({word_, by_key.row_range(keys), queries.transposed, dots.col_range({0, cols}), ahead_});
    if (queries.last.given())
      multiply_by_row(word_, by_key.row_range(keys), queries.last, dots.col_range({cols, dots.cols}));
    return dots;
  }

  // Where values that take the place of these scores are kept for a matmul.
  Tensor operand_for(const Tensor& scores, Workspace& home) const {
    return word_ == DType::f32 ? scores : padded(home, scores.rows, scores.cols, word_);
  }

  // Adds one block's term to `sums`, or starts them. After the last block they go to `result`, if one is given.
  void add_term(TileMatMul term, bool first, const Tensor& result) const {
    const Tensor sums = term.out;
    const bool stores = result.given() && tiles_can_store(result, word_);
    if (!first) term.plus = sums;
    if (stores) term.out = result;
    multiply_tiles(term);
    if (result.given() && !stores) store_rows(sums, result);
  }

  // sums[q] += the sum over these keys k of weights[k, q] by_key[k].
  void sum_over_keys(const Tensor& weights, Range keys, const Tensor& by_key, const Tensor& sums,
                     const Tensor& result = {}) const {
    const Tensor a = word_ == DType::f32 ? weights : packed(weights, workspaces.pairs);
    const Tensor b = by_key.row_range({words_for(keys.begin, word_), words_for(keys.end, word_)});
    add_term({word_, a, b, sums, ahead_, true}, keys.begin == 0, keys.end == k_.rows ? result : Tensor{});
  }

  // Dropout's factors, shaped as the scores. They are drawn along the keys, and so are transposed.
  Tensor dropout_factors(Range keys, Range queries) const {
    if (!op_.dropout.active()) return {};
    const Wide d;
    const Tensor factors = padded(workspaces.factors, queries.size(), keys.size());
    for (Index r = 0; r < factors.rows; ++r) {
      const Mask mask(op_.dropout, head_.first_score(queries.begin + r) + keys.begin, factors.cols);
      for (Index i = 0; i < factors.cols; i += kLanes)
        hn::StoreU(mask.apply(d, i, hn::Set(d, 1)), d, factors.row(r) + i);
    }
    const Tensor transposed = padded(workspaces.factors_transposed, factors.cols, factors.rows);
    pack_transposed(factors, DType::f32, transposed);
    return transposed;
  }

  const Attention& op_;
  const AttentionHead& head_;
  DType word_;
  Prefetcher& ahead_;
  Index dim_ = op_.shape.head_dim;
  float scale_ = 1 / std::sqrt(static_cast<float>(dim_));
  float log2_scale_ = scale_ * std::numbers::log2e_v<float>;  // turns a dot product into a power of two
  Tensor k_ = words_along_rows(head_.k(op_.keys), word_, workspaces.k);
};

// The softmax is online: each block of keys may raise a query's maximum, and what was summed before then shrinks.
class Forward : HeadMath {
 public:
  Forward(const Attention& op, const AttentionHead& head, DType word, Prefetcher& ahead)
      : HeadMath(op, head, word, ahead) {}

  void run(Range queries) {
    const Queries q = by_query(head_.q(op_.queries, queries), workspaces.q_transposed, workspaces.last_q);
    const Tensor out = padded(workspaces.out, queries.size(), dim_);
    max_.fill(std::numeric_limits<float>::lowest());
    sum_.fill(0);
    for_blocks(k_.rows, kKeyBlock, 2, [&](Range keys) HWY_ATTR {
      const Tensor scores = dot_products(k_, keys, q, workspaces.scores);
      const Tensor weights = operand_for(scores, workspaces.weights);
      const Tensor factors = dropout_factors(keys, queries);
      for (Index lane = 0; lane < scores.cols; lane += kLanes) exponentiate(scores, factors, weights, lane);
      if (keys.begin > 0) store_rows(out, out, factor_.data());
      sum_over_keys(weights, keys, v_, out);
    });

    const Wide d;
    for (Index lane = 0; lane < queries.size(); lane += kLanes) {
      const Vec sum = hn::LoadU(d, &sum_[lane]);
      const Vec log = hn::MulAdd(sum, hn::Zero(d), hn::Log(d, sum));  // Highway's logarithm alone would drop a NaN
      hn::StoreU(hn::MulAdd(hn::LoadU(d, &max_[lane]), hn::Set(d, scale_), log), d, &max_[lane]);
      hn::StoreU(hn::Set(d, 1) / sum, d, &factor_[lane]);
    }
    std::copy_n(max_.begin(), queries.size(), head_.log_sum_exp(op_.log_sum_exp, queries));
    store_rows(out, head_.out(op_.out, queries), factor_.data());
  }

 private:
  // For one vector of queries.
  HWY_INLINE void exponentiate(const Tensor& scores, const Tensor& factors, const Tensor& weights, Index lane) {
    const Wide d;
    const float* score = scores.row(0);
    const float* factor = factors.row(0);
    const Row weight(weights, 0);
    const Index step = scores.cols;
    const Index end = scores.size();
    const Vec scale = hn::Set(d, log2_scale_);

    Vec most = hn::LoadU(d, score + end - step + lane);
    for (Index i = lane; i + step < end; i += 2 * step)
      most = hn::Max(most, hn::Max(hn::LoadU(d, score + i), hn::LoadU(d, score + i + step)));
    const Vec old_max = hn::LoadU(d, &max_[lane]);
    const Vec max = hn::Max(old_max, most);
    const Vec shrink = exp2(d, (old_max - max) * scale);

    Vec sum = hn::LoadU(d, &sum_[lane]) * shrink;
    Prefetcher ahead = ahead_;
    for (Index i = lane, r = 0; i < end; i += step, ++r) {
      if (r % kKeysPerFetch == 0) ahead.step();
      const Vec power = exp2(d, (hn::LoadU(d, score + i) - max) * scale);
      sum = sum + power;
      weight.store(d, i, factor != nullptr ? power * hn::LoadU(d, factor + i) : power);
    }
    ahead_ = ahead;
    hn::StoreU(max, d, &max_[lane]);
    hn::StoreU(sum, d, &sum_[lane]);
    hn::StoreU(shrink, d, &factor_[lane]);
  }

  Tensor v_ = packed(head_.v(op_.keys), workspaces.v_packed);
  PerQuery max_{};  // of the dot products
  PerQuery sum_{};
  PerQuery factor_{};  // for a query's row of the result
};

// With P the probabilities and D the dropout: dV = D(P)' dO, dS = P (D(dO V') - rowsum(dO O)), dQ = dS K, dK = dS' Q.
class Backward : HeadMath {
 public:
  Backward(const AttentionBackward& op, const AttentionHead& head, DType word, Prefetcher& ahead)
      : HeadMath(op.forward, head, word, ahead), backward_(op) {}

  void run(Range queries) {
    const Tensor own_q = head_.q(op_.queries, queries);
    const Tensor own_d_out = head_.out(backward_.d_out, queries);
    const Queries q_transposed = by_query(own_q, workspaces.q_transposed, workspaces.last_q);
    const Queries d_out_transposed = by_query(own_d_out, workspaces.d_out_transposed, workspaces.last_d_out);
    const Tensor q = packed(own_q, workspaces.q_packed);
    const Tensor d_out = packed(own_d_out, workspaces.d_out_packed);
    const Tensor d_q = padded(workspaces.out, queries.size(), dim_);
    summarise(queries, own_d_out);

    for_blocks(k_.rows, kKeyBlock, 2, [&](Range keys) HWY_ATTR {
      const Tensor scores = dot_products(k_, keys, q_transposed, workspaces.scores);
      const Tensor d_scores = dot_products(v_, keys, d_out_transposed, workspaces.d_scores);
      const Tensor weights = operand_for(scores, workspaces.weights);
      const Tensor d_weights = operand_for(d_scores, workspaces.d_weights);
      differentiate(scores, d_scores, dropout_factors(keys, queries), weights, d_weights);
      sum_over_queries(weights, queries, d_out, d_v_.row_range(keys), head_.v(backward_.d_keys).row_range(keys));
      sum_over_queries(d_weights, queries, q, d_k_.row_range(keys), head_.k(backward_.d_keys).row_range(keys));
      sum_over_keys(d_weights, keys, k_packed_, d_q, head_.q(backward_.d_queries, queries));
    });
  }

 private:
  // Lanes past the last query get no weight.
  void summarise(Range queries, const Tensor& d_out) {
    const float* log_sum_exp = head_.log_sum_exp(op_.log_sum_exp, queries);
    shift_.fill(std::numeric_limits<float>::max());
    const Index dim = dim_;
    Row out(head_.out(op_.out, queries), 0);
    Row grad(d_out, 0);
    for (Index r = 0; r < queries.size(); ++r, out.next(), grad.next()) {
      shift_[r] = log_sum_exp[r] * std::numbers::log2e_v<float>;
      expected_[r] = sum_lanes(dim, [&](auto d, Index i) HWY_ATTR { return out.load(d, i) * grad.load(d, i); });
    }
  }

  // Writes D(P) to `weights`, and dS, scaled as the scores were, to `d_weights`.
  void differentiate(const Tensor& scores, const Tensor& d_scores, const Tensor& factors, const Tensor& weights,
                     const Tensor& d_weights) const {
    const Wide d;
    const float* score = scores.row(0);
    const float* d_score = d_scores.row(0);
    const float* factor = factors.row(0);
    const Row weight(weights, 0);
    const Row d_weight(d_weights, 0);
    const Vec log2_scale = hn::Set(d, log2_scale_);
    const Vec scale = hn::Set(d, scale_);
    Prefetcher ahead = ahead_;
    for (Index lane = 0, step = scores.cols, end = scores.size(); lane < step; lane += kLanes) {
      const Vec shift = hn::LoadU(d, &shift_[lane]);
      const Vec expected = hn::LoadU(d, &expected_[lane]) * scale;
      for (Index i = lane, r = 0; i < end; i += step, ++r) {
        if (r % kKeysPerFetch == 0) ahead.step();
        const Vec power = hn::MulSub(hn::LoadU(d, score + i), log2_scale, shift);
        // With huge scores, rounding alone could lift the power far above zero.
        const Vec probability = exp2(d, hn::IfThenZeroElse(power > hn::Zero(d), power));
        Vec kept = probability;
        Vec grad = hn::LoadU(d, d_score + i);
        if (factor != nullptr) {
          kept = kept * hn::LoadU(d, factor + i);
          grad = grad * hn::LoadU(d, factor + i);
        }
        weight.store(d, i, kept);
        d_weight.store(d, i, probability * hn::MulSub(grad, scale, expected));
      }
    }
    ahead_ = ahead;
  }

  // sums[k] += the sum over these queries q of weights[k, q] by_query[q].
  void sum_over_queries(const Tensor& weights, Range queries, const Tensor& by_query, const Tensor& sums,
                        const Tensor& result) const {
    const Tensor a = words_along_rows(weights, word_, workspaces.pairs);
    add_term({word_, a, by_query, sums, ahead_}, queries.begin == 0,
             queries.end == op_.shape.queries.size() ? result : Tensor{});
  }

  const AttentionBackward& backward_;
  Tensor v_ = words_along_rows(head_.v(op_.keys), word_, workspaces.v);
  Tensor k_packed_ = packed(head_.k(op_.keys), workspaces.k_packed);
  Tensor d_k_ = padded(workspaces.d_k, k_.rows, dim_);
  Tensor d_v_ = padded(workspaces.d_v, k_.rows, dim_);
  PerQuery shift_{};     // the log-sum-exp, as a power of two
  PerQuery expected_{};  // rowsum(dO O)
};

// Multiplying in bf16 rounds the probabilities and their gradients, as tensor cores do, and for the same head sizes.
DType word_for(const Attention& op) {
  return op.shape.head_dim % 8 == 0 && op.queries.dtype == op.keys.dtype ? word_type(op.keys.dtype) : DType::f32;
}

void attention(const Attention& op, Range tasks) {
  const AttentionShape& shape = op.shape;
  const DType word = word_for(op);
  for (Index task = tasks.begin; task < tasks.end; ++task) {
    const AttentionHead head(shape, task);
    const AttentionHead next(shape, task + 1);
    Prefetcher::Tensors wanted{next.start_of(op.keys, shape.keys), next.start_of(op.out, shape.queries)};
    Prefetcher ahead(wanted);
    Forward forward(op, head, word, ahead);
    for_blocks(shape.queries.size(), kQueryBlock, kLanes, [&](Range queries) HWY_ATTR { forward.run(queries); });
  }
}

void attention_backward(const AttentionBackward& op, Range tasks) {
  const AttentionShape& shape = op.forward.shape;
  const DType word = op.d_out.dtype == op.forward.keys.dtype ? word_for(op.forward) : DType::f32;
  for (Index task = tasks.begin; task < tasks.end; ++task) {
    const AttentionHead head(shape, task);
    const AttentionHead next(shape, task + 1);
    Prefetcher::Tensors wanted{next.start_of(op.forward.keys, shape.keys), next.start_of(op.forward.out, shape.queries),
                               next.start_of(op.d_out, shape.queries), next.start_of(op.d_keys, shape.keys)};
    Prefetcher ahead(wanted);
    Backward backward(op, head, word, ahead);
    for_blocks(shape.queries.size(), kQueryBlock, kLanes, [&](Range queries) HWY_ATTR { backward.run(queries); });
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
