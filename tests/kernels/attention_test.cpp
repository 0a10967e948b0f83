#include <cmath>

#include "kernels/cpu/tiles.hpp"
#include "kernels/work.hpp"
#include "tests/kernels/bench.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/helpers.hpp"

namespace vit::test {
namespace {

constexpr std::uint32_t kStep = 4;

// Q and the output are [samples x queries, query heads x dim], and K and V are [samples x keys, key heads x dim].
struct Reference {
  AttentionShape shape;
  Dropout dropout;
  Matrix q, k, v, d_out;
  Matrix out{q.rows, q.cols}, log_sum_exp{shape.samples.size() * shape.query_heads(), shape.queries.size()};
  Matrix d_q{q.rows, q.cols}, d_k{k.rows, k.cols}, d_v{k.rows, k.cols};
  Index pairs = 0;     // of a query and a key that it sees
  Index document = 0;  // if set, sample s has documents of this many tokens, and s more

  void solve() {
    for (Index row = 0; row < q.rows; ++row) {
      for (Index head = 0; head < shape.query_heads(); ++head) solve(row, head);
    }
  }

  void solve(Index row, Index head) {
    const Index dim = shape.head_dim;
    const Index sample = row / shape.queries.size();
    const Index position = shape.queries.begin + row % shape.queries.size();
    Index count = 0;
    while (count < shape.keys.size() && (!shape.causal || shape.keys.begin + count <= position)) ++count;
    Index hidden = 0;
    const auto is_early = [&](Index key) {
      return (shape.window > 0 && key <= position - shape.window) ||
             (document > 0 && key / (document + sample) < position / (document + sample));
    };
    while (hidden < count && is_early(shape.keys.begin + hidden)) ++hidden;
    count -= hidden;
    pairs += count;
    const Index global_head =
        ((shape.samples.begin + sample) * shape.all_heads + shape.heads.begin) * shape.group + head;
    const Index first_score =
        (global_head * shape.all_tokens + position) * shape.all_tokens + shape.keys.begin + hidden;
    const Index first_key = sample * shape.keys.size() + hidden;
    const Index own = head * dim;
    const Index shared = head / shape.group * dim;
    const double scale = 1 / std::sqrt(dim);
    std::vector<double> p(count);
    std::vector<double> dp(count);
    double sum = 0;
    for (Index j = 0; j < count; ++j) {
      for (Index i = 0; i < dim; ++i) p[j] += q(row, own + i) * k(first_key + j, shared + i) * scale;
      sum += p[j] = std::exp(p[j]);
    }
    log_sum_exp(sample * shape.query_heads() + head, row % shape.queries.size()) = std::log(sum);
    double expected = 0;
    for (Index j = 0; j < count; ++j) {
      p[j] /= sum;
      const double factor = dropout_factor(dropout, kStep, first_score + j);
      for (Index i = 0; i < dim; ++i) {
        out(row, own + i) += p[j] * factor * v(first_key + j, shared + i);
        d_v(first_key + j, shared + i) += p[j] * factor * d_out(row, own + i);
        dp[j] += factor * v(first_key + j, shared + i) * d_out(row, own + i);
      }
      expected += p[j] * dp[j];
    }
    for (Index j = 0; j < count; ++j) {
      for (Index i = 0; i < dim; ++i) {
        d_q(row, own + i) += p[j] * (dp[j] - expected) * scale * k(first_key + j, shared + i);
        d_k(first_key + j, shared + i) += p[j] * (dp[j] - expected) * scale * q(row, own + i);
      }
    }
  }
};

Reference drawn(Bench& bench, const AttentionShape& shape, float probability) {
  const auto random = [&](Range tokens, Index heads, double deviation = 1) {
    return bench.random(shape.samples.size() * tokens.size(), heads * shape.head_dim, deviation);
  };
  return {
      shape,
      {probability, {9, Purpose::attention_dropout, 1}, bench.put_raw<StepState>({{.step = kStep}}).row<StepState>(0)},
      random(shape.queries, shape.query_heads(), 1.5),
      random(shape.keys, shape.heads.size()),
      random(shape.keys, shape.heads.size()),
      random(shape.queries, shape.query_heads())};
}

Reference solved(Bench& bench, const AttentionShape& shape, float probability) {
  Reference reference = drawn(bench, shape, probability);
  reference.solve();
  return reference;
}

// Puts an operand into a tensor of its own, with `before` and `after` heads' worth of NaN around each key head's part.
HeadView put_view(Bench& bench, const AttentionShape& shape, const Matrix& values, Index before, Index after) {
  const Index width = shape.heads.empty() ? 0 : values.cols / shape.heads.size();
  const Index offset = before * shape.head_dim;
  const Index stride = offset + width + after * shape.head_dim;
  Matrix spread = filled(values.rows, shape.heads.size() * stride, NAN);
  for (Index r = 0; r < values.rows; ++r) {
    for (Index c = 0; c < values.cols; ++c) spread(r, c / width * stride + offset + c % width) = values(r, c);
  }
  return {bench.put(spread), offset, stride};
}

// `spacing` is 1 for views with gaps, each in another place, and 0 for views without.
Qkv put_views(Bench& bench, const AttentionShape& shape, const std::array<Matrix, 3>& qkv, Index spacing) {
  return {put_view(bench, shape, qkv[0], spacing, spacing), put_view(bench, shape, qkv[1], 2 * spacing, 0),
          put_view(bench, shape, qkv[2], 0, spacing)};
}

// The values in a view. It checks that nothing was written around them.
Tensor gathered(Bench& bench, const HeadView& view, const Matrix& like) {
  const Matrix spread = bench.get(view.tensor);
  Matrix values(like.rows, like.cols);
  const Index width = view.key_heads() == 0 ? 0 : like.cols / view.key_heads();
  Index strays = 0;
  for (Index r = 0; r < spread.rows; ++r) {
    for (Index c = 0; c < spread.cols; ++c) {
      const Index place = c % view.stride - view.offset;
      if (Range{0, width}.contains(place)) {
        values(r, c / view.stride * width + place) = spread(r, c);
      } else if (!std::isnan(spread(r, c))) {
        ++strays;
      }
    }
  }
  CHECK(strays == 0);
  return bench.put(values);
}

Attention prepare(Bench& bench, const Reference& r, DType out, Index spacing = 1) {
  return {r.shape, r.dropout, put_views(bench, r.shape, {r.q, r.k, r.v}, spacing),
          bench.blank(r.out.rows, r.out.cols, out), bench.blank(r.log_sum_exp.rows, r.log_sum_exp.cols, DType::f32)};
}

AttentionBackward backward_of(Bench& bench, const Reference& r, const Attention& op, Index spacing = 1) {
  const Matrix by_key = filled(r.k.rows, r.k.cols, NAN);
  return {op, bench.put(r.d_out),
          put_views(bench, r.shape, {filled(r.q.rows, r.q.cols, NAN), by_key, by_key}, spacing)};
}

void check_gradients(Bench& bench, const Qkv& got, const Reference& r, double slack) {
  CHECK(bench.error(gathered(bench, got.q, r.d_q), r.d_q, slack) <= 1);
  CHECK(bench.error(gathered(bench, got.k, r.d_k), r.d_k, slack) <= 1);
  CHECK(bench.error(gathered(bench, got.v, r.d_v), r.d_v, slack) <= 1);
}

// Tensor cores round the probabilities and their gradients to the operands' type. So does the CPU's bf16 dot product,
// which takes head sizes that are multiples of 8.
double slack_for(const Bench& bench, const AttentionShape& shape, double in_f32) {
  const bool rounds =
      test_device() == "cuda" || (shape.head_dim % 8 == 0 && cpu::word_type(bench.dtype()) != DType::f32);
  if (!rounds || bench.dtype() == DType::f32) return in_f32;
  return bench.dtype() == DType::f16 ? 0x1p-10 : 0x1p-7;
}

void check_attention(const std::vector<AttentionShape>& shapes) {
  on_every_backend([&](Bench& bench) {
    for (const AttentionShape& shape : shapes) {
      for (const float probability : {0.0F, 0.25F}) {
        INFO("shape " << &shape - shapes.data() << ", dropout " << probability);
        const Reference r = solved(bench, shape, probability);
        Attention op = prepare(bench, r, bench.dtype());
        bench.run(op);
        CHECK(bench.error(op.out, r.out, slack_for(bench, r.shape, 5e-6)) <= 1);
        CHECK(bench.error(op.log_sum_exp, r.log_sum_exp) <= 1);
        CHECK(work_of(op).flops == 4.0 * r.pairs * shape.head_dim);

        op.out = bench.put(r.out, DType::f32);  // so that its rounding is not part of the error
        const AttentionBackward backward = backward_of(bench, r, op);
        bench.run(backward);
        check_gradients(bench, backward.d_qkv, r, slack_for(bench, r.shape, 1e-5));
      }
    }
  });
}

TEST_CASE("attention and its gradients, with offsets, dropout and several blocks of queries and keys", "[kernels]") {
  check_attention({{{0, 2}, {0, 2}, {0, 65}, {0, 65}, 2, 65, 32},
                   {{3, 6}, {1, 3}, {0, 1}, {0, 17}, 5, 17, 5},
                   {{1, 2}, {2, 3}, {10, 160}, {31, 70}, 3, 197, 20},
                   {{0, 1}, {0, 1}, {0, 3}, {0, 2}, 1, 3, 1},
                   {{0, 2}, {0, 1}, {0, 34}, {0, 33}, 1, 34, 48},
                   {{0, 1}, {0, 2}, {0, 5}, {0, 35}, 2, 35, 70},
                   {{2, 2}, {0, 1}, {0, 3}, {0, 3}, 1, 3, 4},
                   {{0, 2}, {1, 1}, {0, 3}, {0, 3}, 1, 3, 4},
                   {{0, 1}, {1, 2}, {0, 97}, {2, 159}, 2, 159, 12},
                   {{0, 1}, {1, 2}, {0, 97}, {2, 159}, 2, 159, 32}});
}

TEST_CASE("attention with grouped key heads, and with a causal mask in every position", "[kernels]") {
  check_attention({{{1, 3}, {1, 3}, {0, 19}, {3, 40}, 4, 40, 12, 3},             // without a mask
                   {{0, 1}, {1, 2}, {0, 145}, {0, 145}, 2, 145, 16, 2, true},    // on the diagonal
                   {{2, 4}, {0, 2}, {7, 24}, {7, 24}, 2, 30, 5, 1, true},        // and further along it
                   {{0, 1}, {0, 2}, {20, 30}, {0, 21}, 2, 30, 8, 2, true},       // wholly visible
                   {{0, 2}, {0, 2}, {0, 20}, {20, 30}, 2, 30, 8, 2, true},       // wholly masked
                   {{0, 1}, {0, 1}, {3, 120}, {50, 190}, 1, 190, 8, 2, true},    // blind queries and unseen keys
                   {{0, 1}, {0, 1}, {100, 170}, {1, 140}, 1, 170, 32, 1, true},  // the diagonal leaves the keys
                   {{0, 1}, {0, 1}, {0, 2}, {0, 2}, 1, 2, 8, 2, true},           // one masked pair
                   {{0, 2}, {1, 1}, {0, 3}, {0, 3}, 1, 3, 4, 2, true}});         // no heads
}

TEST_CASE("attention within a sliding window", "[kernels]") {
  check_attention({{{0, 2}, {0, 1}, {0, 290}, {0, 290}, 1, 290, 8, 2, true, 37},  // past whole blocks of keys
                   {{0, 1}, {0, 2}, {0, 9}, {0, 9}, 2, 9, 5, 1, true, 2},
                   {{1, 2}, {0, 1}, {60, 170}, {3, 60}, 1, 170, 6, 1, true, 20}});  // most queries see nothing
}

TEST_CASE("attention within documents, also in a window", "[kernels]") {
  on_every_backend([](Bench& bench) {
    bench.set_gap(0);
    for (const auto& [document, window] : {std::pair{1, 0}, {7, 0}, {61, 0}, {61, 25}}) {
      INFO("documents of " << document << ", window " << window);
      Reference r =
          drawn(bench, {{3, 5}, {0, 1}, {0, 150}, {0, 150}, 1, 150, 8, 2, true, window}, window > 0 ? 0.25F : 0);
      r.document = document;
      r.solve();
      std::vector<std::int32_t> positions(450, kPadding);  // of samples 2 to 4
      for (int i = 0; i < 300; ++i)
        positions[150 + i] = i < 150 && document == 1 ? kPadding : i % 150 % (document + i / 150);
      r.shape.documents = {bench.put_ints(positions).row<std::int32_t>(0), 2};
      const AttentionBackward op = backward_of(bench, r, prepare(bench, r, bench.dtype(), 0), 0);
      bench.run(op.forward);
      bench.run(op);
      const double slack = bench.dtype() == DType::f32 ? 1e-5 : bench.dtype() == DType::f16 ? 0x1p-9 : 0x1p-6;
      CHECK(bench.error(op.forward.out, r.out, slack) <= 1);
      CHECK(bench.error(op.forward.log_sum_exp, r.log_sum_exp, 1e-5) <= 1);
      check_gradients(bench, op.d_qkv, r, slack);
    }
  });
}

TEST_CASE("causal attention over 1,024 tokens", "[kernels]") {
  check_attention({{{0, 1}, {0, 1}, {0, 1024}, {0, 1024}, 1, 1024, 8, 1, true}});
}

// A tolerance would hide a small leak, which is enough for a model to learn to read ahead.
TEST_CASE("later keys and values change no bit of a causal result", "[kernels]") {
  on_every_backend([](Bench& bench) {
    constexpr Index kEarlier = 37;  // in the middle of a tile, and of a pair of 16-bit values
    Reference r = drawn(bench, {{0, 1}, {0, 1}, {0, 70}, {0, 70}, 1, 70, 16, 2, true}, 0);
    const auto earlier_results = [&] {
      const AttentionBackward op = backward_of(bench, r, prepare(bench, r, bench.dtype(), 0), 0);
      bench.run(op.forward);
      bench.run(op);
      return std::array{bench.get(op.forward.out.row_range({0, kEarlier})).values,
                        bench.get(op.d_qkv.q.tensor.row_range({0, kEarlier})).values};
    };
    const auto before = earlier_results();
    for (Index i = kEarlier * r.k.cols; i < std::ssize(r.k.values); ++i) {
      r.k.values[i] *= -64;
      r.v.values[i] *= 1024;
    }
    CHECK((earlier_results() == before));
  });
}

// These are the shapes that cuDNN takes. Tensor cores round the probabilities and their gradients to the operands'
// type.
TEST_CASE("attention on aligned operands of one type", "[kernels]") {
  on_every_backend([](Bench& bench) {
    const double slack = bench.dtype() == DType::f32 ? 1e-5 : bench.dtype() == DType::f16 ? 0x1p-9 : 0x1p-6;
    for (const Index spacing : {0, 1}) {
      bench.set_gap(8 * spacing);
      for (const AttentionShape& shape : {AttentionShape{{0, 2}, {0, 3}, {0, 65}, {0, 65}, 3, 65, 32},
                                          AttentionShape{{1, 4}, {1, 3}, {2, 7}, {0, 19}, 4, 19, 8},
                                          AttentionShape{{0, 2}, {0, 2}, {5, 24}, {5, 24}, 2, 24, 8, 1, true},
                                          AttentionShape{{0, 3}, {1, 3}, {0, 19}, {0, 19}, 3, 19, 8, 3, true},
                                          AttentionShape{{0, 2}, {0, 2}, {9, 14}, {0, 9}, 2, 14, 16, 2, true}}) {
        INFO("groups of " << shape.group << ", " << shape.queries.size() << " queries, spacing " << spacing);
        const Reference r = solved(bench, shape, shape.samples.size() == 3 ? 0.25F : 0);
        Attention op = prepare(bench, r, bench.dtype(), spacing);
        op.log_sum_exp =
            bench.blank(1, r.log_sum_exp.values.size(), DType::f32).reshaped(r.log_sum_exp.rows, r.log_sum_exp.cols);
        const AttentionBackward backward = backward_of(bench, r, op, spacing);
        bench.run(op);
        bench.run(backward);
        CHECK(bench.error(op.out, r.out, slack) <= 1);
        CHECK(bench.error(op.log_sum_exp, r.log_sum_exp, 1e-5) <= 1);
        check_gradients(bench, backward.d_qkv, r, slack);
      }
    }
  });
}

// Under the mask, the first two blocks of keys are hidden from some queries, and the first from all.
TEST_CASE("attention over blocks of keys merges into attention over all, and so do its gradients", "[kernels]") {
  on_every_backend([](Bench& bench) {
    for (const bool causal : {false, true}) {
      const Reference r = solved(bench, {{1, 2}, {0, 3}, {4, 9}, {0, 20}, 3, 20, 11, 2, causal}, 0.25F);
      const auto on_keys = [](Qkv qkv, Range keys) {
        qkv.k.tensor = qkv.k.tensor.row_range(keys);
        qkv.v.tensor = qkv.v.tensor.row_range(keys);
        return qkv;
      };
      std::vector<Attention> parts;
      for (const Range keys : {Range{12, 20}, Range{7, 12}, Range{0, 7}}) {
        Attention& op = parts.emplace_back(prepare(bench, r, DType::f32));
        op.shape.keys = keys;
        op.qkv = on_keys(op.qkv, keys);
        bench.run(op);
        if (parts.size() > 1)
          bench.run(MergeAttention{r.shape.head_dim, op.out, op.log_sum_exp, parts[0].out, parts[0].log_sum_exp});
      }
      CHECK(bench.error(parts[0].out, r.out, slack_for(bench, r.shape, 5e-6)) <= 1);
      CHECK(bench.error(parts[0].log_sum_exp, r.log_sum_exp) <= 1);

      const AttentionBackward all = backward_of(bench, r, parts[0]);
      const Tensor d_q = bench.put(Matrix(r.q.rows, r.q.cols), DType::f32);
      for (Attention op : parts) {
        op.out = bench.put(r.out, DType::f32);
        op.log_sum_exp = parts[0].log_sum_exp;
        Qkv terms = on_keys(all.d_qkv, op.shape.keys);
        terms.q = {bench.blank(d_q.rows, d_q.cols, DType::f32), 0, r.shape.group * r.shape.head_dim};
        bench.run(AttentionBackward{op, all.d_out, terms});
        bench.run(DropoutAdd{.from = terms.q.tensor, .to = d_q, .plus = d_q});
      }
      const double slack = slack_for(bench, r.shape, 1e-5);
      CHECK(bench.error(d_q, r.d_q, slack) <= 1);
      CHECK(bench.error(gathered(bench, all.d_qkv.k, r.d_k), r.d_k, slack) <= 1);
      CHECK(bench.error(gathered(bench, all.d_qkv.v, r.d_v), r.d_v, slack) <= 1);
    }
  });
}

TEST_CASE("one key head gives the same bits however many threads share it", "[kernels]") {
  for (const bool causal : {false, true}) {
    check_on_any_threads([&](Bench& bench) {
      const Reference r = drawn(bench, {{0, 1}, {0, 1}, {0, 300}, {0, 300}, 1, 300, 8, 2, causal}, 0.25F);
      const AttentionBackward op = backward_of(bench, r, prepare(bench, r, DType::f32, 0), 0);
      bench.run(op.forward);
      bench.run(op);
      return std::vector{op.forward.out, op.forward.log_sum_exp, op.d_qkv.q.tensor, op.d_qkv.k.tensor,
                         op.d_qkv.v.tensor};
    });
  }
}

}  // namespace
}  // namespace vit::test
