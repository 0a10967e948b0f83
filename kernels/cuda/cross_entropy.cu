// Softmax cross-entropy over a range of the classes. A block takes each row, so that a few hundred rows of a large
// vocabulary fill a GPU.
#include "kernels/cuda/simt.cuh"
#include "kernels/soft_labels.hpp"

namespace vit::cuda {
namespace {

__shared__ std::array<double, kWarps> parts;

// A block has as many warps as its row keeps busy.
template <class Operation>
void by_blocks(void (*kernel)(Operation), cudaStream_t stream, const Operation& op) {
  const Index warps = std::clamp<Index>(op.logits.cols / (Index{16} * kWarp), 1, kWarps);
  start(kernel, stream, op.logits.rows, static_cast<int>(warps) * kWarp, op);
}

// Calls visit(column, its four logits) on this thread's quads of the block's row.
template <class Visit>
__device__ void for_quads(const Tensor& logits, const Visit& visit) {
  const auto count = static_cast<int>(logits.cols);
  for (auto col = static_cast<int>(4 * threadIdx.x); col < count; col += static_cast<int>(4 * blockDim.x))
    visit(col, read(logits.row(blockIdx.x) + col, count - col));
}

template <class Visit>
__device__ void for_logits(const Tensor& logits, const Visit& visit) {
  for_quads(logits, [&](int col, const Quad& quad) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (col + i < logits.cols) visit(col + i, quad[i]);
    }
  });
}

__global__ void summarise_logits(const SummariseLogits op) {
  LogitSummary summary = no_logits();
  if (op.logits.cols > 0) {
    const int last = static_cast<int>(op.logits.cols) - 1;
    float own_max = kNoScore;
    int own_best = last;
    for_logits(op.logits, [&](int col, float logit) {
      own_best = logit > own_max ? col : own_best;
      own_max = fmaxf(own_max, logit);
    });
    const float max = over_block(own_max, parts, [](float a, float b) { return fmaxf(a, b); });
    const int best = over_block(own_max == max ? own_best : last, parts, [](int a, int b) { return std::min(a, b); });
    float rest = 0;
    float total = 0;
    for_logits(op.logits, [&](int col, float logit) {
      rest += col == best ? 0 : expf(logit - max);
      total += logit;
    });
    summary = {max, static_cast<float>(op.first_class + best), sum_over_block(rest, parts),
               sum_over_block(total, parts), logit_at_labels(op, blockIdx.x)};
  }
  if (threadIdx.x == 0) *op.summaries.row<LogitSummary>(blockIdx.x) = summary;
}

__device__ void add_to_totals(const CrossEntropy& op) {
  Totals own;
  for (Index row = threadIdx.x; row < op.logits.rows; row += blockDim.x) {
    const Index label = op.samples[row].label;
    if (label == kNoLabel) continue;
    const LogitSummary all = merge_summaries(op.summaries, row, op.logits.rows);
    own.targets += 1;
    own.loss += op.samples[row].weight * loss_of(op, all);
    own.correct += static_cast<Index>(all.best) == label ? 1 : 0;
  }
  const Totals all{sum_over_block(own.targets, parts), sum_over_block(own.loss, parts),
                   sum_over_block(own.correct, parts)};
  if (threadIdx.x > 0) return;
  op.totals->targets += all.targets;
  op.totals->loss += all.loss;
  op.totals->correct += all.correct;
}

// A thread writes only the elements that it has read, so d_logits may be the logits.
__global__ void cross_entropy(const CrossEntropy op) {
  const Index row = blockIdx.x;
  if (row == 0 && op.totals != nullptr) add_to_totals(op);
  const LogitSummary all = merge_summaries(op.summaries, row, op.logits.rows);
  const Sample sample = op.samples[row];
  const float weight = op.state->loss_weight * sample.weight;
  const float spread = spread_of(op);
  for_quads(op.logits, [&](int col, const Quad& logits) {
    store(op.d_logits, row, col, each([&](int i) {
            if (sample.label == kNoLabel) return 0.0F;
            const float share = share_of(sample, op.first_class + col + i);
            if (share > 0) return sample.weight * gradient_at_share(op, all, logits[i], share);
            return (expf(logits[i] - all.max) / (1 + all.rest) - spread) * weight;
          }));
  });
}

}  // namespace

void launch(cudaStream_t stream, const SummariseLogits& op) { by_blocks(summarise_logits, stream, op); }
void launch(cudaStream_t stream, const CrossEntropy& op) { by_blocks(cross_entropy, stream, op); }

}  // namespace vit::cuda
