// Each operand's heads are first copied into a stack of matrices whose sides are multiples of 8. That gives cuBLASLt
// one stride from matrix to matrix, and the alignment that its tensor-core kernels need. The query heads of a key head
// lie one above the other and form one matrix, so the matmuls for dK and dV sum over them.
#include "kernels/cuda/batched_attention.hpp"

#include <utility>

#include "kernels/causal_mask.hpp"

namespace vit::cuda {
namespace {

constexpr Index kMostBytes = Index{256} << 20U;  // a piece of this size fills any GPU
constexpr Index kMostTasks = 32768;              // a grid's outer dimensions count to 65,535

// Under a causal mask, a piece of the queries leaves out the keys that none of them sees. Eight pieces leave out 7/16
// of the pairs, where half are masked.
constexpr Index kMaskedPieces = 8;
constexpr Index kLeastMaskedQueries = 256;  // of a piece, so that its matmuls stay efficient

// The workspace's layout, for `tasks` key heads at a time and `queries` of each of their query heads.
struct Stacks {
  Stacks(const AttentionHeads& op, DType operand, Index tasks, Index queries, std::byte* memory = nullptr) {
    const Index rows = op.shape.group * queries;
    const Index keys = round_up(op.shape.keys.size(), 8);
    const Index dim = round_up(op.shape.head_dim, 8);
    const auto take = [&](Index height, Index width, DType dtype) {
      const Tensor stack{memory != nullptr ? memory + bytes : nullptr, dtype, tasks * height, width};
      bytes += round_up(stack.bytes(), kAlignment);
      return stack;
    };
    const auto result_for = [&](const Heads& heads) { return heads.first.dtype == operand ? operand : DType::f32; };
    q = take(rows, dim, operand);
    k = take(keys, dim, operand);
    v = take(keys, dim, operand);
    scores = take(rows, keys, DType::f32);
    weights = take(rows, keys, operand);
    if (!op.is_backward()) {
      out = take(rows, dim, result_for(op.out));
      return;
    }
    const Index all_queries = op.shape.queries.size();
    const bool adds_up = queries < all_queries || visible_keys(op.shape, all_queries - 1) < op.shape.keys.size();
    d_out = take(rows, dim, operand);
    d_weights = take(rows, keys, DType::f32);
    d_scores = take(rows, keys, operand);
    d_q = take(rows, dim, result_for(op.d_q));
    d_k = take(keys, dim, adds_up ? DType::f32 : result_for(op.d_k));
    d_v = take(keys, dim, d_k.dtype);
    if (adds_up && is_masked(op.shape)) term = take(keys, dim, DType::f32);
  }

  // The stacks for a piece that takes only the first `keys` of each task. Those of d_k and d_v stay whole.
  Stacks with_keys(Index keys, Index tasks) const {
    Stacks cut = *this;
    for (Tensor* stack : {&cut.k, &cut.v, &cut.term}) stack->rows = tasks * keys;
    for (Tensor* stack : {&cut.scores, &cut.weights, &cut.d_weights, &cut.d_scores}) stack->cols = stack->stride = keys;
    return cut;
  }

  Index bytes = 0;
  Tensor q, k, v, scores, weights, out;
  Tensor d_out, d_weights, d_scores, d_q, d_k, d_v;
  Tensor term;  // one piece's term of d_k or d_v; given only where pieces may leave out keys
};

void run_tasks(Launcher& launcher, Matmuls& matmuls, const AttentionHeads& op, Range tasks, const Stacks& whole) {
  const auto move = [&](const Heads& heads, Index token, const Tensor& stack, bool unstack) {
    const Range own = tasks.scaled(heads.group);
    launch(launcher.stream(),
           StackHeads{heads, static_cast<unsigned>(own.begin), token, stack.rows / own.size(), stack, unstack});
  };
  const auto stack = [&](const Heads& heads, Index token, const Tensor& to) { move(heads, token, to, false); };
  const auto unstack = [&](const Tensor& from, const Heads& heads, Index token) { move(heads, token, from, true); };
  const auto multiply = [&](const MatMul& stacks) { matmuls.multiply(stacks, tasks.size()); };
  const auto row_per_task = [&](const Tensor& all) { return all.reshaped(tasks.size(), all.size() / tasks.size()); };

  const Range query_heads = tasks.scaled(op.shape.group);
  const Index height = whole.q.rows / query_heads.size();
  Index stacked_keys = 0;
  if (whole.term.given()) {
    launch(launcher.stream(), Zero{whole.d_k});
    launch(launcher.stream(), Zero{whole.d_v});
  }
  for (Index query = 0; query < op.shape.queries.size(); query += height) {
    const Index last = std::min(query + height, op.shape.queries.size()) - 1;
    const Index keys = round_up(std::max<Index>(visible_keys(op.shape, last), 1), 8);
    const Stacks s = whole.with_keys(keys, tasks.size());
    const auto add_over_queries = [&](const Tensor& a, const Tensor& b, const Tensor& sums) {
      if (!s.term.given()) return multiply({.a = a, .b = b, .out = sums, .transpose_a = true, .accumulate = query > 0});
      multiply({.a = a, .b = b, .out = s.term, .transpose_a = true});
      const Tensor to = row_per_task(sums).col_range({0, keys * sums.cols});
      launch(launcher.stream(), DropoutAdd{.from = row_per_task(s.term), .to = to, .plus = to});
    };
    if (std::exchange(stacked_keys, keys) != keys) {
      stack(op.k, 0, s.k);
      stack(op.v, 0, s.v);
    }
    const Softmax softmax{op.shape, op.dropout, op.log_sum_exp, static_cast<unsigned>(query_heads.begin),
                          query,    height,     s.scores,       s.weights};
    stack(op.q, query, s.q);
    multiply({.a = s.q, .b = s.k, .out = s.scores, .transpose_b = true});
    if (!op.is_backward()) {
      launch(launcher.stream(), softmax);
      multiply({.a = s.weights, .b = s.v, .out = s.out});
      unstack(s.out, op.out, query);
      continue;
    }
    stack(op.d_out, query, s.d_out);
    multiply({.a = s.d_out, .b = s.v, .out = s.d_weights, .transpose_b = true});
    launch(launcher.stream(), SoftmaxBackward{softmax, op.out, op.d_out, s.d_weights, s.d_scores});
    multiply({.a = s.d_scores, .b = s.k, .out = s.d_q});
    add_over_queries(s.d_scores, s.q, s.d_k);
    add_over_queries(s.weights, s.d_out, s.d_v);
    unstack(s.d_q, op.d_q, query);
  }
  if (!op.is_backward()) return;
  unstack(whole.d_k, op.d_k, 0);
  unstack(whole.d_v, op.d_v, 0);
}

}  // namespace

void run_batched_attention(Launcher& launcher, Matmuls& matmuls, const AttentionHeads& op, DType operand) {
  Workspace& workspace = launcher.workspace();
  const Index limit = std::min(workspace.limit(), kMostBytes);
  Index queries = round_up(op.shape.queries.size(), 8);
  if (is_masked(op.shape)) {
    const Index parts = std::clamp<Index>(queries / kLeastMaskedQueries, 1, kMaskedPieces);
    queries = round_up(ceil_div(queries, parts), 8);
  }
  while (queries > 8 && Stacks(op, operand, 1, queries).bytes > limit) queries = round_up(queries / 2, 8);
  const Index most_tasks = std::clamp<Index>(limit / Stacks(op, operand, 1, queries).bytes, 1, kMostTasks);

  const Index pieces = ceil_div(op.tasks(), most_tasks);
  for (Index piece = 0; piece < pieces; ++piece) {
    const Range tasks = Range{0, op.tasks()}.share(pieces, piece);
    std::byte* memory = workspace.take(Stacks(op, operand, tasks.size(), queries).bytes);
    run_tasks(launcher, matmuls, op, tasks, Stacks(op, operand, tasks.size(), queries, memory));
  }
}

}  // namespace vit::cuda
