// Softmax cross-entropy over a range of the classes. A block takes each row. The blocks of a large vocabulary are large
// too, so that few rows are under way at once, and the gradient's pass finds its row in the L2 cache.
#include "kernels/cuda/octets.cuh"
#include "kernels/soft_labels.hpp"

namespace vit::cuda {
namespace {

// More would leave a thread too few registers.
template <class T>
constexpr int kMostThreadsOfRow = (std::is_same_v<T, Any> ? 16 : 24) * kWarp;

__shared__ std::array<double, kWarp> parts;

// A row need not be whole octets to be regular, since the last one is taken on its own.
template <class Visit>
void specialise_rows(const Tensor& logits, const Tensor& d_logits, const Visit& visit) {
  const auto octets = [](Tensor tensor) {
    tensor.cols = tensor.cols / 8 * 8;
    return tensor;
  };
  specialise(are_regular(logits.dtype, octets(logits), octets(d_logits)), logits.dtype, visit);
}

// A block has as many warps as its row keeps busy.
template <class T, class Operation>
void by_blocks(void (*kernel)(Operation), cudaStream_t stream, const Operation& op) {
  const Index warps = std::clamp<Index>(op.logits.cols / (Index{32} * kWarp), 1, kMostThreadsOfRow<T> / kWarp);
  start(kernel, stream, op.logits.rows, static_cast<int>(warps) * kWarp, op);
}

// Calls visit(a value of the type to access them by, the first column, how many there are) on this thread's octets of
// the block's row.
template <class T, class Visit>
__device__ void for_octets(const Tensor& logits, const Visit& visit) {
  const auto count = static_cast<int>(logits.cols);
  auto col = static_cast<int>(8 * threadIdx.x);
#pragma unroll 2
  for (; col + 8 <= count; col += static_cast<int>(8 * blockDim.x)) visit(T{}, col, 8);
  if (col < count) visit(Any{}, col, count - col);
}

// In one pass: a thread scales its sum down whenever it meets a larger logit. All threads get the result.
template <class T>
__device__ LogitSummary summarise(const SummariseLogits& op) {
  if (op.logits.cols == 0) return no_logits();
  const Index row = blockIdx.x;
  const float at_label = logit_at_labels(op.targets[row], {op.first_class, op.first_class + op.logits.cols},
                                         [&](Index col) { return load(op.logits, row, col)[0]; });
  const int last = static_cast<int>(op.logits.cols) - 1;
  float own_max = kNoScore;
  int own_best = last;
  float rest = 0;
  float total = 0;
  for_octets<T>(op.logits, [&](auto type, int col, int count) {
    const Octet logits = load8<decltype(type)>(op.logits, row, col);
    const float before = own_max;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i >= count || !(logits[i] > own_max)) continue;
      own_max = logits[i];
      own_best = col + i;
    }
    if (own_max > before) rest = (rest + 1) * expf(before - own_max);
    rest += sum(each<8>([&](int i) { return i < count && col + i != own_best ? expf(logits[i] - own_max) : 0; }));
    total += sum(logits);
  });
  const float max = over_block(own_max, parts, [](float a, float b) { return fmaxf(a, b); });
  const int best = over_block(own_max == max ? own_best : last, parts, [](int a, int b) { return std::min(a, b); });
  rest = (own_max == max && own_best == best ? rest : rest + 1) * expf(own_max - max);
  return {max, static_cast<float>(op.first_class + best), sum_over_block(rest, parts), sum_over_block(total, parts),
          at_label};
}

template <class T>
__global__ void __launch_bounds__(kMostThreadsOfRow<T>, 1) summarise_logits(const SummariseLogits op) {
  const LogitSummary summary = summarise<T>(op);
  if (threadIdx.x == 0) *op.summaries.row<LogitSummary>(blockIdx.x) = summary;
}

// A thread writes only the elements that it has read, so d_logits may be the logits. The first two threads then mend
// the labels' elements, whose logits they have kept.
template <class T>
__global__ void __launch_bounds__(kMostThreadsOfRow<T>, 1) cross_entropy(const CrossEntropy op) {
  const Index row = blockIdx.x;
  const Target& target = op.targets[row];
  const int label = threadIdx.x == 0 ? target.label : target.other_label;
  const int label_col = label - static_cast<int>(op.first_class);
  const bool mends = threadIdx.x < (target.label == target.other_label ? 1U : 2U) && target.label != kNoLabel &&
                     Range{0, op.logits.cols}.contains(label_col) && share_of(target, label) > 0;
  const float logit = mends ? load(op.logits, row, label_col)[0] : 0;
  __syncthreads();
  const LogitSummary all =
      op.summarises ? summarise<T>(op.summary()) : merge_summaries(op.summaries, row, op.logits.rows);
  if (op.summarises && threadIdx.x == 0) *op.summaries.row<LogitSummary>(row) = all;
  if (!op.d_logits.given()) return;

  const float mended = mends ? target.weight * gradient_at_share(op, all, logit, share_of(target, label)) : 0;
  const float weight = op.state->loss_weight * target.weight;
  const float spread = spread_of(op);
  const float share = 1 / (1 + all.rest);
  const bool counts = target.label != kNoLabel;
  for_octets<T>(op.logits, [&](auto type, int col, int /*count*/) {
    const Octet logits = load8<decltype(type)>(op.logits, row, col);
    store8<decltype(type)>(op.d_logits, row, col, each<8>([&](int i) {
                             return counts ? (expf(logits[i] - all.max) * share - spread) * weight : 0;
                           }));
  });
  __syncthreads();
  if (!mends) return;
  Tensor up_to_label = op.d_logits;
  up_to_label.cols = label_col + 1;
  store(up_to_label, row, label_col, {{mended}});
}

__global__ void add_to_totals(const CrossEntropy op) {
  Totals own;
  for (Index row = threadIdx.x; row < op.logits.rows; row += blockDim.x) {
    const Index label = op.targets[row].label;
    if (label == kNoLabel) continue;
    const LogitSummary all = merge_summaries(op.summaries, row, op.logits.rows);
    if (op.predictions != nullptr) op.predictions[row] = all.best;
    own.targets += 1;
    own.loss += op.targets[row].weight * loss_of(op, all);
    own.correct += static_cast<Index>(all.best) == label ? 1 : 0;
  }
  const Totals all{sum_over_block(own.targets, parts), sum_over_block(own.loss, parts),
                   sum_over_block(own.correct, parts)};
  if (threadIdx.x > 0) return;
  op.totals->targets += all.targets;
  op.totals->loss += all.loss;
  op.totals->correct += all.correct;
}

}  // namespace

void launch(cudaStream_t stream, const SummariseLogits& op) {
  specialise_rows(op.logits, {},
                  [&](auto type) { by_blocks<decltype(type)>(summarise_logits<decltype(type)>, stream, op); });
}

void launch(cudaStream_t stream, const CrossEntropy& op) {
  if (op.summarises || op.d_logits.given())
    specialise_rows(op.logits, op.d_logits,
                    [&](auto type) { by_blocks<decltype(type)>(cross_entropy<decltype(type)>, stream, op); });
  if (op.totals != nullptr && op.logits.rows > 0) start(add_to_totals, stream, 1, kBlock, op);
}

}  // namespace vit::cuda
