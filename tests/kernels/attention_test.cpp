#include <cmath>

#include "kernels/cpu/tiles.hpp"
#include "tests/kernels/bench.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/helpers.hpp"

namespace vit::test {
namespace {

constexpr std::uint32_t kStep = 4;

// `queries` and `keys` are both [head, q/k/v, dim].
struct Reference {
  AttentionShape shape;
  Dropout dropout;
  Matrix queries, keys, d_out;
  Matrix out{d_out.rows, d_out.cols}, log_sum_exp{shape.samples.size() * shape.heads.size(), shape.queries.size()};
  Matrix d_queries{queries.rows, queries.cols}, d_keys{keys.rows, keys.cols};

  void solve() {
    for (Index row = 0; row < queries.rows; ++row) {
      for (Index head = 0; head < shape.heads.size(); ++head) solve(row, head);
    }
  }

  void solve(Index row, Index head) {
    const Index dim = shape.head_dim;
    const Index count = shape.keys.size();
    const Index sample = row / shape.queries.size();
    const Index query =
        ((shape.samples.begin + sample) * shape.all_heads + shape.heads.begin + head) * shape.all_tokens +
        shape.queries.begin + row % shape.queries.size();
    const Index q = 3 * head * dim;
    const double scale = 1 / std::sqrt(dim);
    std::vector<double> p(count);
    std::vector<double> dp(count);
    double sum = 0;
    for (Index j = 0; j < count; ++j) {
      for (Index i = 0; i < dim; ++i) p[j] += queries(row, q + i) * keys(sample * count + j, q + dim + i) * scale;
      sum += p[j] = std::exp(p[j]);
    }
    log_sum_exp(sample * shape.heads.size() + head, row % shape.queries.size()) = std::log(sum);
    double expected = 0;
    for (Index j = 0; j < count; ++j) {
      p[j] /= sum;
      const double factor = dropout_factor(dropout, kStep, query * shape.all_tokens + shape.keys.begin + j);
      for (Index i = 0; i < dim; ++i) {
        const double value = keys(sample * count + j, q + 2 * dim + i);
        out(row, head * dim + i) += p[j] * factor * value;
        d_keys(sample * count + j, q + 2 * dim + i) += p[j] * factor * d_out(row, head * dim + i);
        dp[j] += factor * value * d_out(row, head * dim + i);
      }
      expected += p[j] * dp[j];
    }
    for (Index j = 0; j < count; ++j) {
      for (Index i = 0; i < dim; ++i) {
        d_queries(row, q + i) += p[j] * (dp[j] - expected) * scale * keys(sample * count + j, q + dim + i);
        d_keys(sample * count + j, q + dim + i) += p[j] * (dp[j] - expected) * scale * queries(row, q + i);
      }
    }
  }
};

Reference solved(Bench& bench, const AttentionShape& shape, float probability) {
  const Index width = shape.heads.size() * shape.head_dim;
  const Index rows = shape.samples.size() * shape.queries.size();
  const Dropout dropout{
      probability, {9, Purpose::attention_dropout, 1}, bench.put_raw<StepState>({{.step = kStep}}).row<StepState>(0)};
  Reference reference{shape, dropout, bench.random(rows, 3 * width, 1.5),
                      bench.random(shape.samples.size() * shape.keys.size(), 3 * width), bench.random(rows, width)};
  reference.solve();
  return reference;
}

Attention prepare(Bench& bench, const Reference& r, DType out) {
  return {r.shape,
          r.dropout,
          bench.put(r.queries),
          bench.put(r.keys),
          bench.blank(r.out.rows, r.out.cols, out),
          bench.blank(r.log_sum_exp.rows, r.log_sum_exp.cols, DType::f32)};
}

// Tensor cores round the probabilities and their gradients to the operands' type. So does the CPU's bf16 dot product,
// which takes head sizes that are multiples of 8.
double slack_for(const Bench& bench, const AttentionShape& shape, double in_f32) {
  const bool rounds =
      test_device() == "cuda" || (shape.head_dim % 8 == 0 && cpu::word_type(bench.dtype()) != DType::f32);
  if (!rounds || bench.dtype() == DType::f32) return in_f32;
  return bench.dtype() == DType::f16 ? 0x1p-10 : 0x1p-7;
}

TEST_CASE("attention and its gradients, with offsets, dropout and several blocks of queries and keys", "[kernels]") {
  on_every_backend([](Bench& bench) {
    const std::vector<AttentionShape> shapes{
        {{0, 2}, {0, 2}, {0, 65}, {0, 65}, 2, 65, 32},     {{3, 6}, {1, 3}, {0, 1}, {0, 17}, 5, 17, 5},
        {{1, 2}, {2, 3}, {10, 160}, {31, 70}, 3, 197, 20}, {{0, 1}, {0, 1}, {0, 3}, {0, 2}, 1, 3, 1},
        {{0, 2}, {0, 1}, {0, 34}, {0, 33}, 1, 34, 48},     {{0, 1}, {0, 2}, {0, 5}, {0, 35}, 2, 35, 70},
        {{2, 2}, {0, 1}, {0, 3}, {0, 3}, 1, 3, 4},         {{0, 2}, {1, 1}, {0, 3}, {0, 3}, 1, 3, 4},
        {{0, 1}, {1, 2}, {0, 97}, {2, 159}, 2, 159, 12},   {{0, 1}, {1, 2}, {0, 97}, {2, 159}, 2, 159, 32}};
    for (const AttentionShape& shape : shapes) {
      for (const float probability : {0.0F, 0.25F}) {
        const Reference r = solved(bench, shape, probability);
        Attention op = prepare(bench, r, bench.dtype());
        bench.run(op);
        CHECK(bench.error(op.out, r.out, slack_for(bench, r.shape, 5e-6)) <= 1);
        CHECK(bench.error(op.log_sum_exp, r.log_sum_exp) <= 1);

        op.out = bench.put(r.out, DType::f32);  // so that its rounding is not part of the error
        const AttentionBackward backward{op, bench.put(r.d_out), bench.put(Matrix(r.queries.rows, r.queries.cols)),
                                         bench.put(Matrix(r.keys.rows, r.keys.cols))};
        bench.run(backward);
        CHECK(bench.error(backward.d_queries, r.d_queries, slack_for(bench, r.shape, 1e-5)) <= 1);
        CHECK(bench.error(backward.d_keys, r.d_keys, slack_for(bench, r.shape, 1e-5)) <= 1);
      }
    }
  });
}

// These are the shapes that cuDNN takes. Tensor cores round the probabilities and their gradients to the operands'
// type.
TEST_CASE("attention on aligned operands of one type", "[kernels]") {
  on_every_backend([](Bench& bench) {
    const double slack = bench.dtype() == DType::f32 ? 1e-5 : bench.dtype() == DType::f16 ? 0x1p-9 : 0x1p-6;
    for (const Index gap : {0, 8}) {
      bench.set_gap(gap);
      for (const AttentionShape& shape : {AttentionShape{{0, 2}, {0, 3}, {0, 65}, {0, 65}, 3, 65, 32},
                                          AttentionShape{{1, 4}, {1, 3}, {2, 7}, {0, 19}, 4, 19, 8}}) {
        const Reference r = solved(bench, shape, 0);
        Attention op = prepare(bench, r, bench.dtype());
        op.log_sum_exp =
            bench.blank(1, r.log_sum_exp.values.size(), DType::f32).reshaped(r.log_sum_exp.rows, r.log_sum_exp.cols);
        const AttentionBackward backward{op, bench.put(r.d_out), bench.put(Matrix(r.queries.rows, r.queries.cols)),
                                         bench.put(Matrix(r.keys.rows, r.keys.cols))};

        bench.run(op);
        bench.run(backward);
        CHECK(bench.error(op.out, r.out, slack) <= 1);
        CHECK(bench.error(op.log_sum_exp, r.log_sum_exp, 1e-5) <= 1);
        CHECK(bench.error(backward.d_queries, r.d_queries, slack) <= 1);
        CHECK(bench.error(backward.d_keys, r.d_keys, slack) <= 1);
      }
    }
  });
}

TEST_CASE("attention over two blocks of keys merges into attention over both", "[kernels]") {
  on_every_backend([](Bench& bench) {
    const Reference r = solved(bench, {{1, 2}, {0, 3}, {4, 9}, {0, 20}, 3, 20, 11}, 0.25F);
    std::vector<Attention> parts;
    for (const Range keys : {Range{0, 7}, Range{7, 20}}) {
      Attention& op = parts.emplace_back(prepare(bench, r, DType::f32));
      op.shape.keys = keys;
      op.keys = op.keys.row_range(keys);
      bench.run(op);
    }
    bench.run(MergeAttention{r.shape.head_dim, parts[1].out, parts[1].log_sum_exp, parts[0].out, parts[0].log_sum_exp});
    CHECK(bench.error(parts[0].out, r.out, slack_for(bench, r.shape, 5e-6)) <= 1);
    CHECK(bench.error(parts[0].log_sum_exp, r.log_sum_exp) <= 1);
  });
}

}  // namespace
}  // namespace vit::test
