// Each operand's heads are first copied into a stack of matrices whose sides are multiples of 8. That gives cuBLASLt
// one stride from matrix to matrix, and the alignment that its tensor-core kernels need.
#include "kernels/cuda/batched_attention.hpp"

namespace vit::cuda {
namespace {

constexpr Index kMostBytes = Index{256} << 20U;  // a piece of this size fills any GPU
constexpr Index kMostTasks = 32768;              // a grid's outer dimensions count to 65,535

// The workspace's layout, for `tasks` heads at a time and `queries` of each.
struct Stacks {
  Stacks(const AttentionHeads& op, DType operand, Index tasks, Index queries, std::byte* memory = nullptr) {
    const Index keys = round_up(op.shape.keys.size(), 8);
    const Index dim = round_up(op.shape.head_dim, 8);
    const auto take = [&](Index height, Index width, DType dtype) {
      const Tensor stack{memory != nullptr ? memory + bytes : nullptr, dtype, tasks * height, width};
      bytes += round_up(stack.bytes(), kAlignment);
      return stack;
    };
    const auto result_for = [&](const Heads& heads) { return heads.first.dtype == operand ? operand : DType::f32; };
    q = take(queries, dim, operand);
    k = take(keys, dim, operand);
    v = take(keys, dim, operand);
    scores = take(queries, keys, DType::f32);
    weights = take(queries, keys, operand);
    if (!op.is_backward()) {
      out = take(queries, dim, result_for(op.out));
      return;
    }
    const bool adds_up = queries < op.shape.queries.size();
    d_out = take(queries, dim, operand);
    d_weights = take(queries, keys, DType::f32);
    d_scores = take(queries, keys, operand);
    d_q = take(queries, dim, result_for(op.d_q));
    d_k = take(keys, dim, adds_up ? DType::f32 : result_for(op.d_k));
    d_v = take(keys, dim, d_k.dtype);
  }

  Index bytes = 0;
  Tensor q, k, v, scores, weights, out;
  Tensor d_out, d_weights, d_scores, d_q, d_k, d_v;
};

void run_tasks(Launcher& launcher, Matmuls& matmuls, const AttentionHeads& op, Range tasks, const Stacks& s) {
  const auto first_task = static_cast<unsigned>(tasks.begin);
  const auto stack = [&](const Heads& heads, Index token, const Tensor& to) {
    launch(launcher.stream(), StackHeads{heads, first_task, token, to.rows / tasks.size(), to});
  };
  const auto unstack = [&](const Tensor& from, const Heads& heads, Index token) {
    launch(launcher.stream(), StackHeads{heads, first_task, token, from.rows / tasks.size(), from, true});
  };
  const auto multiply = [&](const MatMul& stacks) { matmuls.multiply(stacks, tasks.size()); };

  stack(op.k, 0, s.k);
  stack(op.v, 0, s.v);
  const Index height = s.q.rows / tasks.size();
  for (Index query = 0; query < op.shape.queries.size(); query += height) {
    const Softmax softmax{op.shape, op.dropout, op.log_sum_exp, first_task, query, height, s.scores, s.weights};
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
    multiply({.a = s.d_scores, .b = s.q, .out = s.d_k, .transpose_a = true, .accumulate = query > 0});
    multiply({.a = s.weights, .b = s.d_out, .out = s.d_v, .transpose_a = true, .accumulate = query > 0});
    unstack(s.d_q, op.d_q, query);
  }
  if (!op.is_backward()) return;
  unstack(s.d_k, op.d_k, 0);
  unstack(s.d_v, op.d_v, 0);
}

}  // namespace

void run_batched_attention(Launcher& launcher, Matmuls& matmuls, const AttentionHeads& op, DType operand) {
  Workspace& workspace = launcher.workspace();
  const Index limit = std::min(workspace.limit(), kMostBytes);
  Index queries = round_up(op.shape.queries.size(), 8);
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
