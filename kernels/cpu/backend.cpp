#include "kernels/cpu/backend.hpp"

#include <cstring>
#include <numeric>

#include "kernels/cpu/convolution.hpp"
#include "kernels/cpu/instruction_sets.hpp"
#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/matmul.hpp"
#include "kernels/cpu/matmul_memory.hpp"
#include "kernels/cpu/memory.hpp"
#include "kernels/cpu/onednn_matmul.hpp"
#include "kernels/cpu/pooling.hpp"
#include "kernels/cpu/team.hpp"
#include "kernels/cpu/threads.hpp"
#include "kernels/routing.hpp"

namespace vit::cpu {
namespace {

// Sums other than matmuls are cut into chunks that depend on their size alone.
// They then give the same bits on any number of threads.
constexpr Index kMostChunks = 64;

template <class Operation>
void by_rows(void (*kernel)(const Operation&, Range), const Operation& op, const Tensor& shape) {
  parallel_for(shape.rows, shape.cols, [&](Range rows) { kernel(op, rows); });
}

template <class Operation>
void by_samples(void (*kernel)(const Operation&, Range), const Operation& op, const Tensor& images) {
  const Index positions = op.window.inputs();
  parallel_for(images.rows / positions, positions * images.cols, [&](Range samples) { kernel(op, samples); });
}

template <class Operation>
void by_sorted_rows(void (*kernel)(const Operation&, Range), const Operation& op, const Routing& routing, Index cols) {
  parallel_for(sorted_rows(routing), cols, [&](Range rows) { kernel(op, rows); });
}

void by_tokens(const auto& op, const Tensor& scores) {
  parallel_for(scores.rows, 16 * scores.cols, [&](Range rows) {
    for (Index r = rows.begin; r < rows.end; ++r) run_row(op, r);
  });
}

// Threads take whole key heads, unless those divide so badly that cutting them up is faster. That makes the work at
// most `overhead` times as large.
template <class Operation>
void by_heads(void (*kernel)(const Operation&, Index, Range), const Operation& op, const AttentionShape& shape,
              double overhead) {
  constexpr Index kLeastQueries = 64;  // of a part, since each part packs all the keys
  const Index heads = shape.samples.size() * shape.heads.size();
  const Index queries = shape.group * shape.queries.size();
  const Index cost = queries * shape.keys.size() * shape.head_dim;
  if (heads * cost == 0) return;
  const Index threads = omp_get_max_threads();
  const bool cuts = static_cast<double>(round_up(heads, threads)) > overhead * static_cast<double>(heads);
  const Index parts = cuts ? std::clamp<Index>(queries / kLeastQueries, 1, threads / std::gcd(heads, threads)) : 1;
  parallel_for(heads * parts, cost / parts, [&](Range tasks) { kernel(op, parts, tasks); });
}

// Threads get whole runs, so that the same elements fall into the vector loop's remainder on every replica.
template <class Operation>
void by_elements(void (*kernel)(const Operation&, Range), const Operation& op) {
  constexpr Index kRun = 1024;
  const Range all{0, op.update.weight.cols};
  parallel_for(ceil_div(all.end, kRun), kRun, [&](Range runs) { kernel(op, all.overlap(runs.scaled(kRun))); });
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : threads_(start_team(threads)) {}

  std::string description() const override {
    return std::string("cpu, ") + simd_target() + ", " + OneDnnMatMul::library() + ", " + std::to_string(threads_) +
           (threads_ == 1 ? " thread" : " threads");
  }

  bool accelerates(Precision precision) const override {
    return precision == Precision::fp32 || (precision == Precision::bf16 && has_avx512_bf16());
  }
  bool convolves(DType operands) const override {
    return operands == DType::f32 || MatMulPolicy::of_this_cpu().route(operands) == MatMulRoute::onednn;
  }
  Buffer allocate(Index bytes) override { return cpu::allocate(bytes); }

  void run(const Op& op) override {
    std::visit([this](const auto& chosen) { this->execute(chosen); }, op);
  }

 private:
  static void execute(const Upload& op) {
    std::copy_n(static_cast<const std::byte*>(op.from), op.to.bytes(), op.to.data);
  }
  static void execute(const Download& op) {
    std::copy_n(op.from.data, op.from.bytes(), static_cast<std::byte*>(op.to));
  }
  static void execute(const Copy& op) { execute(DropoutAdd{op.from, op.to}); }
  static void execute(const DropoutAdd& op) { by_rows(copy, op, op.to); }
  static void execute(const Multiply& op) { by_rows(multiply_elements, op, op.to); }
  static void execute(const ExtractPatches& op) { by_rows(extract_patches, op, op.patches); }
  static void execute(const Lookup& op) { by_rows(lookup, op, op.y); }
  static void execute(const Gelu& op) { by_rows(gelu, op, op.x); }
  static void execute(const GeluBackward& op) { by_rows(gelu_backward, op, op.grad); }
  static void execute(const SwiGlu& op) { by_rows(swiglu, op, op.x); }
  static void execute(const SwiGluBackward& op) { by_rows(swiglu_backward, op, op.x); }
  static void execute(const Rope& op) { by_rows(rope, op, op.from.q.tensor); }
  static void execute(const RowMoments& op) { by_rows(row_moments, op, op.x); }
  static void execute(const LayerNorm& op) { by_rows(layer_norm, op, op.x); }
  static void execute(const LayerNormSums& op) { by_rows(layer_norm_sums, op, op.dy); }
  static void execute(const Attention& op) { by_heads(attention, op, op.shape, 1.1); }
  static void execute(const MergeAttention& op) { by_rows(merge_attention, op, op.out); }
  static void execute(const AttentionBackward& op) { by_heads(attention_backward, op, op.forward.shape, 1.4); }
  static void execute(const ChooseExperts& op) { by_tokens(op, op.scores); }
  static void execute(const CountRoutes& op) { by_tokens(op, op.counts); }
  static void execute(const ChooseExpertsBackward& op) { by_tokens(op, op.d_logits); }
  static void execute(const SortPairs& op) { sort_pairs(op); }
  static void execute(const Dispatch& op) { by_sorted_rows(dispatch, op, op.routing, op.sorted.cols); }
  static void execute(const Combine& op) { by_rows(combine, op, op.tokens); }
  static void execute(const GatedSwiGlu& op) { by_sorted_rows(gated_swiglu, op, op.routing, op.x.cols); }
  static void execute(const GatedSwiGluBackward& op) {
    by_sorted_rows(gated_swiglu_backward, op, op.forward.routing, op.dy.cols);
  }
  static void execute(const SummariseLogits& op) { by_rows(summarise_logits, op, op.logits); }
  static void execute(const AdamW& op) { by_elements(adamw, op); }
  static void execute(const Sgd& op) { by_elements(sgd, op); }
  static void execute(const Nesterov& op) { by_elements(nesterov, op); }
  static void execute(const ReluPool& op) { by_samples(relu_pool, op, op.x); }
  static void execute(const ReluPoolBackward& op) { by_samples(relu_pool_backward, op, op.dx); }
  void execute(const WeightsChanged& /*op*/) { onednn_.forget_weights(); }

  // Threads take whole cache lines of the features, so no two add to the same element.
  static void execute(const LookupBackward& op) {
    constexpr Index kLine = 16;
    parallel_for(ceil_div(op.dy.cols, kLine), op.dy.rows * kLine, [&](Range lines) {
      lookup_backward(op, Range{0, op.dy.cols}.overlap(lines.scaled(kLine)));
    });
  }

  static void execute(const CrossEntropy& op) {
    by_rows(cross_entropy, op, op.logits);
    if (op.totals != nullptr) add_to_totals(op);
  }

  static void execute(const Zero& op) {
    parallel_for(op.to.rows, op.to.cols, [&](Range rows) {
      for (Index r = rows.begin; r < rows.end; ++r)
        std::memset(op.to.row<void>(r), 0, op.to.cols * size_of(op.to.dtype));
    });
  }

  void execute(const MatMul& op) {
    const bool in_tiles = MatMulPolicy::of_this_cpu().route(op.a.dtype) == MatMulRoute::tiles;
    if (op.out.size() != 0 && op.a.size() != 0 && in_tiles) return multiply(op, partial_);
    multiply_without_epilogue(op);
    if (op.b_sums.given()) execute(ColumnSum{op.b, op.b_sums});
    run_epilogue(op.epilogue, op.out, [](const auto& epilogue) { execute(epilogue); });
  }

  static void execute(const GroupedMatMul& op) {
    op.a.cols == 0 && !op.transpose_a ? execute(Zero{op.out}) : multiply(op);
  }

  void multiply_without_epilogue(const MatMul& op) {
    if (op.out.size() == 0) return;
    if (op.a.size() != 0) return onednn_.run(op);
    if (!op.accumulate) execute(Zero{op.out});
    add_bias(op.bias, op.out);
  }

  void execute(const Convolve& op) {
    if (op.x.size() != 0 && op.y.size() != 0) return convolver_.run(op);
    if (op.result != Convolve::Result::dw) execute(Zero{op.result == Convolve::Result::y ? op.y : op.x});
    add_bias(op.bias, op.y);
  }

  static void add_bias(const Tensor& bias, const Tensor& to) {
    if (bias.given()) execute(DropoutAdd{.from = bias.repeated(to.rows), .to = to, .plus = to});
  }

  void execute(const ColumnSum& op) {
    const Tensor partial =
        sum_chunks(op.x.rows, op.x.cols, [&](Range rows, float* sums) { column_sum(op.x, rows, sums); });
    add_rows(partial, op.sums);
  }

  void execute(const LayerNormBackward& op) {
    const Index cols = op.dy.cols;
    const Tensor partial =
        sum_chunks(op.dy.rows, 2 * cols, [&](Range rows, float* sums) { layer_norm_backward(op, rows, sums); });
    if (op.d_gain.given()) add_rows(partial.col_range({0, cols}), op.d_gain);
    if (op.d_bias.given()) add_rows(partial.col_range({cols, 2 * cols}), op.d_bias);
  }

  static void execute(const SumSquares& op) {
    const Range all{0, op.grad.cols};
    std::array<double, kMostChunks> sums{};
    parallel_for(kMostChunks, all.size() / kMostChunks, [&](Range chunks) {
      for (Index c = chunks.begin; c < chunks.end; ++c) sums[c] = sum_squares(op.grad, all.share(kMostChunks, c));
    });
    op.totals->grad_squares += std::accumulate(sums.begin(), sums.end(), 0.0);
  }

  // Returns one row of sums for each chunk of rows.
  template <class Kernel>
  Tensor sum_chunks(Index rows, Index cols, const Kernel& kernel) {
    constexpr Index kLeastRows = 32;  // so that adding up the chunks is a small part of the work
    const Tensor partial = partial_.matrix(std::min(kMostChunks, ceil_div(rows, kLeastRows)), cols);
    parallel_for(partial.rows, kLeastRows * cols, [&](Range chunks) {
      for (Index c = chunks.begin; c < chunks.end; ++c) {
        std::fill_n(partial.row(c), cols, 0.0F);
        kernel(Range{0, rows}.share(partial.rows, c), partial.row(c));
      }
    });
    return partial;
  }

  static void add_rows(const Tensor& rows, const Tensor& sums) { column_sum(rows, {0, rows.rows}, sums.row(0)); }

  int threads_;
  OneDnnMatMul onednn_;
  Convolver convolver_;
  Workspace partial_;
};

}  // namespace
}  // namespace vit::cpu

std::unique_ptr<vit::Backend> vit::make_cpu_backend(int threads) { return std::make_unique<cpu::CpuBackend>(threads); }
