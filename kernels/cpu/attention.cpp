// Attention, one key head at a time. Scores exist only in cache, for one block of keys and queries, and backward
// computes them again from each query's log-sum-exp. They are stored [keys, queries]: a lane then belongs to one query,
// and the softmax never adds across a vector.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cpp"
#include <hwy/foreach_target.h>  // compiles the rest of this file once for each instruction set

#include <hwy/contrib/math/math-inl.h>

#include <cmath>

#include "kernels/causal_mask.hpp"
#include "kernels/cpu/attention_head.hpp"
#include "kernels/cpu/simd-inl.hpp"
#include "kernels/cpu/tiles.hpp"

HWY_BEFORE_NAMESPACE();
namespace vit::cpu::HWY_NAMESPACE {
namespace {

constexpr Index kQueryBlock = 80;        // the widest tile
constexpr Index kMaskedQueryBlock = 48;  // narrower, since half of a block on the diagonal is computed in vain
constexpr Index kKeyBlock = 128;         // so that a block of scores is about as large as the first-level cache
constexpr Index kKeysPerFetch = 4;       // the matmuls alone take too few steps to fetch the next head

using PerQuery = std::array<float, kQueryBlock>;

struct Workspaces {
  Workspace k, v, k_packed, v_packed, q_packed, d_out_packed, q_transposed, d_out_transposed, last_q, last_d_out;
  Workspace scores, d_scores, weights, d_weights, pairs, factors, factors_transposed, out, d_k, d_v;
};
thread_local Workspaces workspaces;

Tensor padded(Workspace& home, Index rows, Index cols, DType dtype = DType::f32) {
  return {home.matrix(rows, round_up(cols, kLanes)).data, dtype, rows, round_up(cols, kLanes)};
}

// Calls visit(i, block i) on blocks of about equal size that cover `all`. They begin at multiples of `unit` within it.
template <class Visit>
HWY_INLINE void for_blocks(Range all, Index most, Index unit, const Visit& visit) {
  const Index blocks = ceil_div(all.size(), most);
  for (Index i = 0; i < blocks; ++i) {
    const Range block = Range{0, ceil_div(all.size(), unit)}.share(blocks, i).scaled(unit);
    visit(i, all.overlap({all.begin + block.begin, all.begin + block.end}));
  }
}

// One of the `parts` that the work on a key head is cut into. It writes the results for the blocks of queries, and of
// keys, that it owns. Blocks are dealt out back and forth, because under a causal mask their cost rises or falls.
struct Task {
  Task(Index task, Index all_parts) : key_head(task / all_parts), part(task % all_parts), parts(all_parts) {}

  bool owns(Index block) const {
    const Index turn = block % (2 * parts);
    return turn == part || turn == 2 * parts - 1 - part;
  }

  Index key_head;  // counts through [samples, key heads]
  Index part;
  Index parts;
};

void clear(const Tensor& tensor) {
  for (Index r = 0; r < tensor.rows; ++r) std::memset(tensor.row<void>(r), 0, tensor.cols * size_of(tensor.dtype));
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
  HeadMath(const Attention& op, const Task& task, DType word, Prefetcher& ahead)
      : op_(op), task_(task), word_(word), ahead_(ahead) {}

  // Points `head_` to each query head in turn. Calls visit(queries, whether the task owns them) on blocks of the
  // queries that see a key, and in one task blind(queries) on those that see none.
  template <class Visit, class Blind>
  HWY_INLINE void for_query_blocks(const Visit& visit, const Blind& blind) {
    const AttentionShape& shape = op_.shape;
    Index block = 0;
    for (member_ = 0; member_ < shape.group; ++member_) {
      head_ = {shape, task_.key_head, member_};
      if (task_.part == 0 && first_query_ > 0) blind(Range{0, first_query_});
      for_blocks({first_query_, shape.queries.size()}, is_masked(shape) ? kMaskedQueryBlock : kQueryBlock, kLanes,
                 [&](Index /*i*/, Range queries) HWY_ATTR { visit(queries, task_.owns(block++)); });
    }
  }

  // The keys that any of these queries sees, from the start of a word on.
  Range seen_by(Range queries) const {
    const Index first = head_.first_key(queries.begin);
    const Index end = visible_keys(op_.shape, queries.end - 1);
    return first < end ? Range{first / 2 * 2, end} : Range{};
  }

  // Calls visit(keys, whether the task owns them) on what these queries see of each block of keys.
  template <class Visit>
  HWY_INLINE void for_key_blocks(Range queries, const Visit& visit) const {
    for_blocks({0, k_.rows}, kKeyBlock, 2, [&](Index i, Range block) HWY_ATTR {
      if (const Range keys = block.overlap(seen_by(queries)); !keys.empty()) visit(keys, task_.owns(i));
    });
  }

  // [tokens, dim] as the second operand of a matmul that sums over the tokens.
  Tensor packed(const Tensor& from, Workspace& home) const {
    const Tensor words = padded(home, words_for(from.rows, word_), from.cols);
    pack(from, word_, words);
    return words;
  }

  // [queries, dim] as the second operand of a matmul that sums over dim. Lengths such as 65 and 197 leave one query
  // over after the whole vectors. It would cost as much as a vector of them, so it stays a row.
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

  // [keys, queries]: the dot products of K and Q, and minus infinity where the mask hides a key.
  Tensor masked_scores(Range keys, Range queries, const Queries& q) const {
    const Tensor scores = dot_products(k_, keys, q, workspaces.scores);
    for (Index key = std::max(keys.begin, visible_keys(op_.shape, queries.begin)); key < keys.end; ++key)
      std::fill_n(scores.row(key - keys.begin), queries_blind_to(op_.shape, key) - queries.begin, kNoScore);
    if (!hides_early_keys(op_.shape)) return scores;
    for (Index key = keys.begin, query = queries.begin; key < keys.end; ++key) {
      while (query < queries.end && head_.first_key(query) <= key) ++query;
      std::fill_n(scores.row(key - keys.begin) + query - queries.begin, queries.end - query, kNoScore);
    }
    return scores;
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
  void sum_over_keys(const Tensor& weights, Range queries, Range keys, const Tensor& by_key, const Tensor& sums,
                     const Tensor& result = {}) const {
    const Tensor a = word_ == DType::f32 ? weights : packed(weights, workspaces.pairs);
    const Tensor b = by_key.row_range({words_for(keys.begin, word_), words_for(keys.end, word_)});
    add_term({word_, a, b, sums, ahead_, true}, keys.begin == seen_by(queries).begin, result);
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
  Task task_;
  DType word_;
  Prefetcher& ahead_;
  Index member_ = 0;
  AttentionHead head_{op_.shape, task_.key_head};
  Index first_query_ = queries_blind_to(op_.shape, 0);  // that sees a key
  Index dim_ = op_.shape.head_dim;
  float scale_ = 1 / std::sqrt(static_cast<float>(dim_));
  float log2_scale_ = scale_ * std::numbers::log2e_v<float>;  // turns a dot product into a power of two
  Tensor k_ = words_along_rows(head_.k_or_v(op_.qkv.k), word_, workspaces.k);
};

// The softmax is online: each block of keys may raise a query's maximum, and what was summed before then shrinks.
class Forward : HeadMath {
 public:
  Forward(const Attention& op, const Task& task, DType word, Prefetcher& ahead) : HeadMath(op, task, word, ahead) {}

  void run() {
    const auto blind = [&](Range queries) HWY_ATTR {
      clear(head_.out(op_.out, queries));
      std::fill_n(head_.log_sum_exp(op_.log_sum_exp, queries), queries.size(), kNoScore);
    };
    const auto visit = [&](Range queries, bool owned) HWY_ATTR {
      if (owned) seen_by(queries).empty() ? blind(queries) : attend(queries);
    };
    for_query_blocks(visit, blind);
  }

 private:
  void attend(Range queries) {
    const Queries q = by_query(head_.q(op_.qkv.q, queries), workspaces.q_transposed, workspaces.last_q);
    const Tensor out = padded(workspaces.out, queries.size(), dim_);
    max_.fill(std::numeric_limits<float>::lowest());
    sum_.fill(0);
    for_key_blocks(queries, [&](Range keys, bool /*owned*/) HWY_ATTR {
      const Tensor scores = masked_scores(keys, queries, q);
      const Tensor weights = operand_for(scores, workspaces.weights);
      const Tensor factors = dropout_factors(keys, queries);
      for (Index lane = 0; lane < scores.cols; lane += kLanes) exponentiate(scores, factors, weights, lane);
      if (keys.begin > seen_by(queries).begin) store_rows(out, out, factor_.data());
      sum_over_keys(weights, queries, keys, v_, out);
    });

    const Wide d;
    for (Index lane = 0; lane < queries.size(); lane += kLanes) {
      const Vec sum = hn::LoadU(d, &sum_[lane]);
      const Vec log = hn::MulAdd(sum, hn::Zero(d), hn::Log(d, sum));  // Highway's logarithm alone would drop a NaN
      const auto is_blind = sum == hn::Zero(d);
      const Vec log_sum_exp = hn::MulAdd(hn::LoadU(d, &max_[lane]), hn::Set(d, scale_), log);
      hn::StoreU(hn::IfThenElse(is_blind, hn::Set(d, kNoScore), log_sum_exp), d, &max_[lane]);
      hn::StoreU(hn::IfThenZeroElse(is_blind, hn::Set(d, 1) / sum), d, &factor_[lane]);
    }
    std::copy_n(max_.begin(), queries.size(), head_.log_sum_exp(op_.log_sum_exp, queries));
    store_rows(out, head_.out(op_.out, queries), factor_.data());
  }

  // Turns the scores of one vector of queries into weights.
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

  Tensor v_ = packed(head_.k_or_v(op_.qkv.v), workspaces.v_packed);
  PerQuery max_{};  // of the dot products
  PerQuery sum_{};
  PerQuery factor_{};  // for a query's row of the result
};

// With P the probabilities and D the dropout: dV = D(P)' dO, dS = P (D(dO V') - rowsum(dO O)), dQ = dS K, dK = dS' Q.
// Where a block's queries and its keys belong to two tasks, both compute P and dS. That is up to seven matmuls in place
// of five, but every sum keeps its order.
class Backward : HeadMath {
 public:
  Backward(const AttentionBackward& op, const Task& task, DType word, Prefetcher& ahead)
      : HeadMath(op.forward, task, word, ahead), backward_(op) {}

  void run() {
    const Range unseen{visible_keys(op_.shape, op_.shape.queries.size() - 1), k_.rows};
    for (const HeadView* view : {&backward_.d_qkv.k, &backward_.d_qkv.v}) {
      if (task_.part == 0 && !stores_last_) clear(head_.k_or_v(*view).row_range(unseen));
    }
    if (starts_at_zero_) {
      clear(d_k_);
      clear(d_v_);
    }
    for_query_blocks([&](Range queries, bool owned) HWY_ATTR { propagate(queries, owned); },
                     [&](Range queries) HWY_ATTR { clear(head_.q(backward_.d_qkv.q, queries)); });
    for_blocks({0, stores_last_ ? k_.rows : 0}, kKeyBlock, 2, [&](Index i, Range keys) HWY_ATTR {
      if (!task_.owns(i)) return;
      store_rows(d_k_.row_range(keys), head_.k_or_v(backward_.d_qkv.k).row_range(keys));
      store_rows(d_v_.row_range(keys), head_.k_or_v(backward_.d_qkv.v).row_range(keys));
    });
  }

 private:
  void propagate(Range queries, bool owns_queries) {
    if (owns_queries && seen_by(queries).empty()) clear(head_.q(backward_.d_qkv.q, queries));
    const Tensor own_q = head_.q(op_.qkv.q, queries);
    const Tensor own_d_out = head_.out(backward_.d_out, queries);
    const Queries q_transposed = by_query(own_q, workspaces.q_transposed, workspaces.last_q);
    const Queries d_out_transposed = by_query(own_d_out, workspaces.d_out_transposed, workspaces.last_d_out);
    const Tensor q = packed(own_q, workspaces.q_packed);
    const Tensor d_out = packed(own_d_out, workspaces.d_out_packed);
    const Tensor d_q = padded(workspaces.out, queries.size(), dim_);
    summarise(queries, own_d_out);

    for_key_blocks(queries, [&](Range keys, bool owns_keys) HWY_ATTR {
      if (!owns_queries && !owns_keys) return;
      const Tensor scores = masked_scores(keys, queries, q_transposed);
      const Tensor d_scores = dot_products(v_, keys, d_out_transposed, workspaces.d_scores);
      const Tensor weights = operand_for(scores, workspaces.weights);
      const Tensor d_weights = operand_for(d_scores, workspaces.d_weights);
      differentiate(scores, d_scores, dropout_factors(keys, queries), weights, d_weights);
      if (owns_keys) {
        sum_over_queries(weights, queries, keys, d_out, d_v_, backward_.d_qkv.v);
        sum_over_queries(d_weights, queries, keys, q, d_k_, backward_.d_qkv.k);
      }
      if (owns_queries) {
        const bool last = keys.end == seen_by(queries).end;
        sum_over_keys(d_weights, queries, keys, k_packed_, d_q, last ? head_.q(backward_.d_qkv.q, queries) : Tensor{});
      }
    });
  }

  // Lanes past the last query get no weight.
  void summarise(Range queries, const Tensor& d_out) {
    const float* log_sum_exp = head_.log_sum_exp(op_.log_sum_exp, queries);
    shift_.fill(std::numeric_limits<float>::max());
    const Index dim = dim_;
    Row out(head_.out(op_.out, queries), 0);
    Row grad(d_out, 0);
    for (Index r = 0; r < queries.size(); ++r, out.next(), grad.next()) {
      if (log_sum_exp[r] != kNoScore) shift_[r] = log_sum_exp[r] * std::numbers::log2e_v<float>;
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

  // sums[k] += the sum over these queries q of weights[k, q] by_query[q]. The sums run on through the group's heads.
  void sum_over_queries(const Tensor& weights, Range queries, Range keys, const Tensor& by_query, const Tensor& sums,
                        const HeadView& result) const {
    const AttentionShape& shape = op_.shape;
    const bool first = member_ == 0 && queries.begin == 0 && !starts_at_zero_;
    const bool last = member_ == shape.group - 1 && queries.end == shape.queries.size() && !stores_last_;
    add_term({word_, words_along_rows(weights, word_, workspaces.pairs), by_query, sums.row_range(keys), ahead_}, first,
             last ? head_.k_or_v(result).row_range(keys) : Tensor{});
  }

  const AttentionBackward& backward_;
  // Unless the mask keeps them from some keys, the first block of queries starts the keys' sums, and the last stores
  // them.
  bool stores_last_ = hides_early_keys(op_.shape);
  bool starts_at_zero_ = stores_last_ || is_masked(op_.shape);
  Tensor v_ = words_along_rows(head_.k_or_v(op_.qkv.v), word_, workspaces.v);
  Tensor k_packed_ = packed(head_.k_or_v(op_.qkv.k), workspaces.k_packed);
  Tensor d_k_ = padded(workspaces.d_k, k_.rows, dim_);
  Tensor d_v_ = padded(workspaces.d_v, k_.rows, dim_);
  PerQuery shift_{};     // the log-sum-exp, as a power of two
  PerQuery expected_{};  // rowsum(dO O)
};

// Multiplying in bf16 rounds the probabilities and their gradients, as tensor cores do, and for the same head sizes.
DType word_for(const Attention& op) {
  const DType dtype = op.qkv.q.tensor.dtype;
  const bool alike = op.qkv.k.tensor.dtype == dtype && op.qkv.v.tensor.dtype == dtype;
  return op.shape.head_dim % 8 == 0 && alike ? word_type(dtype) : DType::f32;
}

void attention(const Attention& op, Index parts, Range tasks) {
  const DType word = word_for(op);
  for (Index i = tasks.begin; i < tasks.end; ++i) {
    const AttentionHead next(op.shape, Task(i + 1, parts).key_head);
    Prefetcher::Tensors wanted = next.first_rows({op.qkv.q, op.qkv.k, op.qkv.v, next.as_view(op.out)});
    Prefetcher ahead(wanted);
    Forward(op, {i, parts}, word, ahead).run();
  }
}

void attention_backward(const AttentionBackward& op, Index parts, Range tasks) {
  const Qkv& qkv = op.forward.qkv;
  const DType word = op.d_out.dtype == qkv.k.tensor.dtype ? word_for(op.forward) : DType::f32;
  for (Index i = tasks.begin; i < tasks.end; ++i) {
    const AttentionHead next(op.forward.shape, Task(i + 1, parts).key_head);
    Prefetcher::Tensors wanted = next.first_rows({qkv.q, qkv.k, qkv.v, next.as_view(op.forward.out),
                                                  next.as_view(op.d_out), op.d_qkv.q, op.d_qkv.k, op.d_qkv.v});
    Prefetcher ahead(wanted);
    Backward(op, {i, parts}, word, ahead).run();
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

void attention(const Attention& op, Index parts, Range tasks) { HWY_DYNAMIC_DISPATCH(attention)(op, parts, tasks); }
void merge_attention(const MergeAttention& op, Range rows) { HWY_DYNAMIC_DISPATCH(merge_attention)(op, rows); }
void attention_backward(const AttentionBackward& op, Index parts, Range tasks) {
  HWY_DYNAMIC_DISPATCH(attention_backward)(op, parts, tasks);
}

}  // namespace vit::cpu
#endif
