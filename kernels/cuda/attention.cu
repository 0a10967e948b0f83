// Our part of attention: the masks of dropout and the merging of tiles, and for batched matmuls the softmax between
// them and the copies that stack their operands.
#include "kernels/causal_mask.hpp"
#include "kernels/cuda/octets.cuh"

namespace vit::cuda {
namespace {

template <class From, class To>
__global__ void stack_heads(const StackHeads op) {
  const auto [row, col] = own_pack<8>(op.stack);
  if (row >= op.stack.rows) return;
  const auto height = static_cast<unsigned>(op.height);
  const Index token = op.first_token + static_cast<unsigned>(row) % height;
  const Tensor head = op.heads[op.first_task + static_cast<unsigned>(row) / height];
  if (op.unstack) {
    store8<To>(head, token, col, load8<From>(op.stack, row, col));
  } else {
    store8<To>(op.stack, row, col, load8<From>(head, token, col));
  }
}

// What dropout multiplies a query's weights of eight keys by. A task is one query head of one sample.
__device__ Octet kept_weights(const AttentionShape& shape, const Dropout& dropout, unsigned task, Index query,
                              Index key) {
  const auto heads = static_cast<unsigned>(shape.query_heads());
  const Index first = (shape.samples.begin + task / heads) * shape.all_heads + shape.heads.begin;  // a key head
  const Index head = first * shape.group + task % heads;
  const Index row = head * shape.all_tokens + shape.queries.begin + query;
  return dropout_factors(dropout, row * shape.all_tokens + shape.keys.begin + key);
}

template <class T>
__global__ void dropout_mask(const DropoutMask op) {
  const auto [row, key] = own_pack<8>(op.mask);
  if (row >= op.mask.rows) return;
  const auto queries = static_cast<unsigned>(op.shape.queries.size());
  const unsigned query = static_cast<unsigned>(row) % queries;
  Octet factors{};
  if (key < visible_keys(op.shape, query))
    factors = kept_weights(op.shape, op.dropout, static_cast<unsigned>(row) / queries, query, key);
  store8<T>(op.mask, row, key, each<8>([&factors](int i) { return factors[i] > 0 ? 1.0F : 0.0F; }));
}

template <class T>
__global__ void early_key_bias(const EarlyKeyBias op) {
  const auto [row, key] = own_pack<8>(op.bias);
  if (row >= op.bias.rows) return;
  const auto queries = static_cast<unsigned>(op.shape.queries.size());
  const Index hidden =
      first_key(op.shape, static_cast<unsigned>(row) / queries, static_cast<unsigned>(row) % queries) - key;
  store8<T>(op.bias, row, key, each<8>([hidden](int i) { return i < hidden ? EarlyKeyBias::kHidden : 0; }));
}

// A warp takes the scores of one query of one query head.
class ScoreRow {
 public:
  __device__ explicit ScoreRow(const Softmax& op)
      : task(op.first_task + static_cast<unsigned>(own_row()) / static_cast<unsigned>(op.height)),
        query(op.first_query + static_cast<unsigned>(own_row()) % static_cast<unsigned>(op.height)),
        scale(1 / sqrtf(static_cast<float>(op.shape.head_dim))),
        op_(op),
        first_(is_padding() ? 0 : first_key(op.shape, task / static_cast<unsigned>(op.shape.query_heads()), query)) {}

  __device__ bool is_padding() const { return query >= op_.shape.queries.size(); }
  __device__ bool sees_nothing() const { return is_padding() || visible_keys(op_.shape, query) <= first_; }
  __device__ float& log_sum_exp() const { return op_.log_sum_exp.row(task)[query]; }

  __device__ Octet scores(Index key) const {
    const Octet dots = load8<float>(op_.scores, own_row(), key);
    const auto left = static_cast<int>(visible_keys(op_.shape, query) - key);
    return each<8>([&](int i) { return i < left && key + i >= first_ ? dots[i] * scale : kNoScore; });
  }

  __device__ Octet exponentials(Index key, float offset) const {
    const Octet own = scores(key);
    return each<8>([&](int i) { return expf(own[i] - offset); });
  }

  __device__ Octet kept(Index key) const {
    if (!op_.dropout.active()) return each<8>([](int /*i*/) { return 1.0F; });
    return kept_weights(op_.shape, op_.dropout, task, query, key);
  }

  unsigned task;
  Index query;
  float scale;

 private:
  const Softmax& op_;
  Index first_;  // key
};

template <class T>
__device__ void clear_row(const Tensor& tensor) {
  along_row<8>(tensor.cols, [&](Index col) { store8<T>(tensor, own_row(), col, {}); });
}

// Passes after the first find the row in cache.
template <class T>
__global__ void softmax(const Softmax op) {
  if (own_row() >= op.scores.rows) return;
  const ScoreRow row(op);
  if (row.sees_nothing()) {
    if (!row.is_padding() && lane() == 0) row.log_sum_exp() = kNoScore;
    return clear_row<T>(op.weights);
  }
  float max = kNoScore;
  along_row<8>(op.scores.cols, [&](Index key) {
    for (const float score : row.scores(key).items) max = fmaxf(max, score);
  });
  max = max_across(max);
  float total = 0;
  along_row<8>(op.scores.cols, [&](Index key) { total += sum(row.exponentials(key, max)); });
  total = sum_across(total);
  if (lane() == 0) row.log_sum_exp() = max + logf(total);
  along_row<8>(op.scores.cols, [&](Index key) {
    store8<T>(op.weights, own_row(), key, row.exponentials(key, max) * (1 / total) * row.kept(key));
  });
}

template <class T>
__global__ void softmax_backward(const SoftmaxBackward op) {
  const Softmax& forward = op.forward;
  if (own_row() >= forward.scores.rows) return;
  const ScoreRow row(forward);
  if (row.sees_nothing()) {
    clear_row<T>(forward.weights);
    return clear_row<T>(op.d_scores);
  }
  // The mean of the weights' gradients over all keys, those on other ranks too, equals d_out . out.
  const Tensor out = op.out[row.task];
  const Tensor d_out = op.d_out[row.task];
  float mean = 0;
  along_row(out.cols, [&](Index col) { mean += sum(load(out, row.query, col) * load(d_out, row.query, col)); });
  mean = sum_across(mean);
  const float log_sum_exp = row.log_sum_exp();
  along_row<8>(forward.scores.cols, [&](Index key) {
    const Octet probabilities = row.exponentials(key, log_sum_exp);
    const Octet kept = row.kept(key);
    const Octet d_weights = load8<float>(op.d_weights, own_row(), key);
    store8<T>(forward.weights, own_row(), key, probabilities * kept);
    store8<T>(op.d_scores, own_row(), key,
              probabilities * each<8>([&](int i) { return d_weights[i] * kept[i] - mean; }) * row.scale);
  });
}

// A warp for each head of each query.
__global__ void merge_attention(const MergeAttention op) {
  const auto queries = static_cast<unsigned>(op.log_sum_exp.cols);
  const unsigned task = static_cast<unsigned>(own_row()) / queries;
  const unsigned query = static_cast<unsigned>(own_row()) % queries;
  if (own_row() >= op.log_sum_exp.rows * op.log_sum_exp.cols) return;
  float& log_sum_exp = op.log_sum_exp.row(task)[query];
  const MergedScores merged = merge_scores(log_sum_exp, op.more_log_sum_exp.row(task)[query]);
  __syncwarp();
  if (lane() == 0) log_sum_exp = merged.log_sum_exp;
  const unsigned heads = static_cast<unsigned>(op.out.cols) / static_cast<unsigned>(op.head_dim);
  const auto head_of = [&](const Tensor& tensor) {
    return Heads{{tensor.data, tensor.dtype, queries, op.head_dim, tensor.stride}, heads, op.head_dim}[task];
  };
  const Tensor out = head_of(op.out);
  const Tensor more_out = head_of(op.more_out);
  along_row(op.head_dim, [&](Index col) {
    const Quad old = load(out, query, col);
    const Quad more = load(more_out, query, col);
    store(out, query, col, each([&](int i) { return old[i] + (more[i] - old[i]) * merged.share; }));
  });
}

}  // namespace

void launch(cudaStream_t stream, const StackHeads& op) {
  const Tensor& head = op.heads.first;
  const bool regular = are_regular(head.dtype, head) && head.stride % 8 == 0 && op.heads.head_stride % 8 == 0;
  const auto [from, to] = op.unstack ? std::pair{op.stack.dtype, head.dtype} : std::pair{head.dtype, op.stack.dtype};
  specialise(regular, from, to,
             [&](auto in, auto out) { by_packs<8>(stack_heads<decltype(in), decltype(out)>, stream, op.stack, op); });
}

void launch(cudaStream_t stream, const DropoutMask& op) {
  with_type(op.mask.dtype, [&](auto type) { by_packs<8>(dropout_mask<decltype(type)>, stream, op.mask, op); });
}

void launch(cudaStream_t stream, const EarlyKeyBias& op) {
  with_type(op.bias.dtype, [&](auto type) { by_packs<8>(early_key_bias<decltype(type)>, stream, op.bias, op); });
}

void launch(cudaStream_t stream, const Softmax& op) {
  with_type(op.weights.dtype, [&](auto type) { by_rows(softmax<decltype(type)>, stream, op.scores.rows, op); });
}

void launch(cudaStream_t stream, const SoftmaxBackward& op) {
  with_type(op.d_scores.dtype,
            [&](auto type) { by_rows(softmax_backward<decltype(type)>, stream, op.d_scores.rows, op); });
}

void launch(cudaStream_t stream, const MergeAttention& op) {
  by_rows(merge_attention, stream, op.log_sum_exp.size(), op);
}

}  // namespace vit::cuda
