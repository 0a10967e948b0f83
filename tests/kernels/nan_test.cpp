// No kernel may turn NaN into a number, or a run that has diverged would look sound.
#include <cmath>

#include "tests/kernels/bench.hpp"
#include "tests/support/catch.hpp"

namespace vit::test {
namespace {

constexpr Index kNanRows = 4;
constexpr Index kNanCols = 37;  // whole vectors and a remainder

// Row 1 has one NaN.
Matrix spoiled(Bench& bench, Index col, Index cols = kNanCols) {
  Matrix matrix = bench.random(kNanRows, cols);
  matrix(1, col) = NAN;
  return matrix;
}

bool is_nan(Bench& bench, const Tensor& tensor, Index row, Index col) {
  return std::isnan(bench.get(tensor)(row, col));
}

void at_both_ends(const std::function<void(Bench&, Index)>& test) {
  on_every_backend([&](Bench& bench) {
    for (const Index col : {Index{0}, kNanCols - 1}) test(bench, col);
  });
}

TEST_CASE("pooling passes NaN on, wherever in the window it is", "[kernels]") {
  at_both_ends([](Bench& bench, Index col) {
    bench.set_gap(0);
    const ConvGeometry window{.input = {1, 2, 2}, .kernel = {1, 2, 2}};
    for (Index tap = 0; tap < kNanRows; ++tap) {
      Matrix x = bench.random(kNanRows, kNanCols, 1, 2);
      x(tap, col) = NAN;
      const ReluPool pool{window, bench.put(x, DType::f32), bench.blank(1, kNanCols, DType::f32),
                          bench.put_raw(std::vector<std::uint8_t>(kNanCols)).reshaped(1, kNanCols)};
      bench.run(pool);
      CHECK(is_nan(bench, pool.y, 0, col));
      CHECK_FALSE(is_nan(bench, pool.y, 0, 1));
      const ReluPoolBackward backward{window, pool.y, pool.winners, bench.put(Matrix(kNanRows, kNanCols), DType::f32)};
      bench.run(backward);
      CHECK(is_nan(bench, backward.dx, tap, col));
    }
  });
}

TEST_CASE("rounding, GELU and matmuls pass NaN on", "[kernels]") {
  at_both_ends([](Bench& bench, Index col) {
    const Tensor x = bench.put(Matrix(kNanRows, kNanCols));
    bench.run(Copy{.from = bench.put(spoiled(bench, col), DType::f32), .to = x});
    CHECK(is_nan(bench, x, 1, col));

    const MatMul matmul{x, bench.put(Matrix(kNanCols, 5)), bench.put(Matrix(kNanRows, 5))};
    bench.run(matmul);
    CHECK(is_nan(bench, matmul.out, 1, 4));

    for (const GeluForm form : {GeluForm::erf, GeluForm::tanh}) {
      const Gelu gelu{form, bench.put(spoiled(bench, col)), bench.put(Matrix(kNanRows, kNanCols))};
      bench.run(gelu);
      CHECK(is_nan(bench, gelu.x, 1, col));
      CHECK(is_nan(bench, gelu.y, 1, col));
    }
  });
}

TEST_CASE("LayerNorm and the gradient's norm pass NaN on", "[kernels]") {
  at_both_ends([](Bench& bench, Index col) {
    const Tensor x = bench.put(spoiled(bench, col), DType::f32);
    const Tensor gain = bench.put(bench.random(1, kNanCols), DType::f32);
    const Tensor y = bench.put(Matrix(kNanRows, kNanCols));
    const Tensor inv_std = bench.put(Matrix(kNanRows, 1), DType::f32);
    for (const NormKind kind : {NormKind::layer, NormKind::rms}) {
      bench.run(LayerNorm{x, {}, gain, gain, 0.01F, bench.put(Matrix(kNanRows, kNanCols)), inv_std, y, kind});
      CHECK(is_nan(bench, y, 1, 5));
      CHECK_FALSE(is_nan(bench, y, 0, 5));
    }

    const Tensor totals = bench.put_raw<Totals>({{}});
    bench.run(SumSquares{x.row_range({1, 2}), totals.row<Totals>(0)});
    CHECK(std::isnan(bench.get_raw<Totals>(totals).grad_squares));
  });
}

TEST_CASE("attention passes on NaN in a query, a key or a value", "[kernels]") {
  on_every_backend([](Bench& bench) {
    constexpr Index kDim = 8;
    for (const bool causal : {false, true}) {
      const AttentionShape shape{{0, 1}, {0, 1}, {0, kNanRows}, {0, kNanRows}, 1, kNanRows, kDim, 1, causal};
      for (const Index part : {0, 1, 2}) {
        const Tensor qkv = bench.put(spoiled(bench, part * kDim, 3 * kDim));
        const Attention op{shape,
                           {},
                           {{qkv, 0, qkv.cols}, {qkv, kDim, qkv.cols}, {qkv, 2 * kDim, qkv.cols}},
                           bench.put(Matrix(kNanRows, kDim)),
                           bench.put(Matrix(1, kNanRows), DType::f32)};
        bench.run(op);
        CHECK(is_nan(bench, op.out, 1, 0));
      }
    }
  });
}

TEST_CASE("SwiGLU, RoPE and the lookup pass NaN on", "[kernels]") {
  at_both_ends([](Bench& bench, Index col) {
    for (const Index in_pair : {0, 1}) {
      const SwiGlu swiglu{bench.put(spoiled(bench, 2 * col + in_pair, 2 * kNanCols)),
                          bench.put(Matrix(kNanRows, kNanCols))};
      bench.run(swiglu);
      CHECK(is_nan(bench, swiglu.y, 1, col));
      const Tensor dx = bench.put(Matrix(kNanRows, 2 * kNanCols));
      bench.run(SwiGluBackward{swiglu.x, bench.put(Matrix(kNanRows, kNanCols)), dx});
      CHECK(is_nan(bench, dx, 1, 2 * col));
    }

    const Tensor x = bench.put(spoiled(bench, col, 6 * kNanCols));
    const Qkv heads{{x, 0, x.cols}, {x, 2 * kNanCols, x.cols}, {x, 4 * kNanCols, x.cols}};
    bench.run(Rope{heads, heads, 1, bench.put(bench.random(kNanRows, 2 * kNanCols), DType::f32)});
    CHECK(is_nan(bench, x, 1, kNanCols + col));

    const Tensor samples = bench.put_ints({1});
    const Lookup lookup{bench.put(spoiled(bench, col)), samples, 0, bench.put(Matrix(1, kNanCols))};
    bench.run(lookup);
    const LookupBackward backward{lookup.y, samples, 0, bench.put(Matrix(kNanRows, kNanCols), DType::f32)};
    bench.run(backward);
    CHECK(is_nan(bench, backward.d_table, 1, col));
  });
}

TEST_CASE("the loss passes on NaN in any logit", "[kernels]") {
  at_both_ends([](Bench& bench, Index col) {
    const Tensor logits = bench.put(spoiled(bench, col), DType::f32);
    const auto* samples = bench.put_raw(std::vector<Target>(kNanRows, {.label = 5})).row<Target>(0);
    const auto* state = bench.put_raw<StepState>({{.loss_weight = 1}}).row<StepState>(0);
    const Tensor summaries = bench.put(Matrix(kNanRows, kSummaryCols), DType::f32);
    const Tensor totals = bench.put_raw<Totals>({{}});
    const Tensor d_logits = bench.put(Matrix(kNanRows, kNanCols));
    bench.run(SummariseLogits{logits, samples, 0, summaries});
    bench.run(CrossEntropy{logits, samples, 0, kNanCols, summaries, 0, state, totals.row<Totals>(0), d_logits});
    CHECK(std::isnan(bench.get_raw<Totals>(totals).loss));
    CHECK(is_nan(bench, d_logits, 1, col));
  });
}

}  // namespace
}  // namespace vit::test
