#include <cmath>
#include <numbers>

#include "tests/kernels/bench.hpp"
#include "tests/support/catch.hpp"

namespace vit::test {
namespace {

// A matmul with a bias. Its terms are few and coarse, so that its result is exact in every type, and it does not matter
// whether a backend rounds that before the epilogue.
struct ExactMatMul {
  ExactMatMul(Bench& bench, Index rows, Index inner, Index cols, bool accumulate) : result(rows, cols) {
    const auto coarse = [&](Index height, Index width, double deviation) {
      Matrix matrix = bench.random(height, width, deviation);
      for (double& value : matrix.values) value = std::round(value) / 4;
      return matrix;
    };
    const Matrix a = coarse(rows, inner, inner > 9 ? 0.5 : 2);
    const Matrix b = coarse(inner, cols, 2);
    const Matrix bias = coarse(1, cols, 2);
    if (accumulate) result = coarse(rows, cols, 2);
    op = {.a = bench.put(a),
          .b = bench.put(b),
          .out = accumulate ? bench.put(result, DType::f32) : bench.blank(rows, cols, bench.dtype()),
          .bias = bench.put(bias, DType::f32),
          .accumulate = accumulate};
    for (Index r = 0; r < rows; ++r) {
      for (Index c = 0; c < cols; ++c) {
        result(r, c) += bias(0, c);
        for (Index k = 0; k < inner; ++k) result(r, c) += a(r, k) * b(k, c);
      }
    }
  }

  Matrix result;
  MatMul op;
};

// Thin, empty and odd shapes, and ones that are cut into tiles, strips and slices of the sum.
constexpr std::array<std::array<Index, 3>, 6> kShapes{
    {{9, 3, 37}, {6, 0, 5}, {0, 3, 5}, {3, 4, 0}, {111, 7, 144}, {102, 530, 80}}};

double gelu(GeluForm form, double x) {
  if (form == GeluForm::erf) return x / 2 * std::erfc(-x / std::numbers::sqrt2);
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

void check_gelu(Bench& bench, GeluForm form, Index rows, Index inner, Index cols) {
  ExactMatMul forward(bench, rows, inner, cols, false);
  const Tensor y = bench.blank(rows, cols, bench.dtype());
  forward.op.epilogue = Gelu{.form = form, .y = y};
  bench.run(forward.op);
  Matrix wanted = forward.result;
  for (double& value : wanted.values) value = gelu(form, value);
  CHECK(bench.error(y, wanted) <= 1);

  ExactMatMul backward(bench, rows, inner, cols, false);
  backward.op.epilogue = GeluBackward{form, forward.op.out};
  bench.run(backward.op);
  for (std::size_t i = 0; i < wanted.values.size(); ++i) {
    const double x = forward.result.values[i];
    wanted.values[i] = backward.result.values[i] * (gelu(form, x + 1e-6) - gelu(form, x - 1e-6)) / 2e-6;
  }
  CHECK(bench.error(backward.op.out, wanted) <= 2);  // a derivative that was kept has been rounded too
}

TEST_CASE("GELU and its backward as epilogues, in both forms", "[kernels]") {
  on_every_backend([](Bench& bench) {
    for (const auto& [rows, inner, cols] : kShapes) {
      INFO(rows << " x " << inner << " x " << cols);
      for (const GeluForm form : {GeluForm::erf, GeluForm::tanh}) check_gelu(bench, form, rows, inner, cols);
    }
  });
}

void check_residual(Bench& bench, ExactMatMul matmul, float probability) {
  const auto* state = bench.put_raw<StepState>({{.step = 7}}).row<StepState>(0);
  const Dropout dropout{probability, {42, Purpose::mlp_dropout, 3}, state};
  const Dropout path{probability, {42, Purpose::mlp_path, 3}, state};
  Matrix wanted = bench.random(matmul.result.rows, matmul.result.cols);
  const Tensor stream = bench.put(wanted, DType::f32);
  matmul.op.epilogue = DropoutAdd{{}, stream, stream, dropout, {5, {2, 5}, 9, 11, 161}, path};
  bench.run(matmul.op);
  for (Index r = 0; r < wanted.rows; ++r) {
    for (Index c = 0; c < wanted.cols; ++c) {
      const Index element = ((5 + r / 3) * 9 + 2 + r % 3) * 161 + 11 + c;
      wanted(r, c) += matmul.result(r, c) * dropout_factor(dropout, 7, element) * dropout_factor(path, 7, 5 + r / 3);
    }
  }
  CHECK(bench.error(stream, wanted) <= 1);
}

TEST_CASE("dropout and the residual as an epilogue", "[kernels]") {
  on_every_backend([](Bench& bench) {
    for (const auto& [rows, inner, cols] : kShapes) {
      for (const bool accumulate : {false, true}) {
        INFO(rows << " x " << inner << " x " << cols << ", accumulate " << accumulate);
        for (const float probability : {0.0F, 0.3F})
          check_residual(bench, {bench, rows, inner, cols, accumulate}, probability);
      }
    }
  });
}

}  // namespace
}  // namespace vit::test
