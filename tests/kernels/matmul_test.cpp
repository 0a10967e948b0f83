#include <cmath>

#include "kernels/cpu/backend.hpp"
#include "tests/kernels/bench.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/helpers.hpp"

namespace vit::test {
namespace {

Matrix product(const Matrix& a, const Matrix& b, const MatMul& op, Matrix out) {
  for (Index r = 0; r < out.rows; ++r) {
    for (Index k = 0; k < (op.transpose_a ? a.rows : a.cols); ++k) {
      const double left = op.transpose_a ? a(k, r) : a(r, k);
      // Through pointers, because a debug build would spend minutes in calls.
      const double* right = b.values.data() + (op.transpose_b ? k : k * b.cols);
      const Index stride = op.transpose_b ? b.cols : 1;
      double* sums = out.values.data() + r * out.cols;
      for (Index c = 0; c < out.cols; ++c) sums[c] += left * right[c * stride];
    }
  }
  return out;
}

// With a weight, the result is in the compute type, and otherwise f32.
void check_matmul(Bench& bench, Index m, Index k, Index n, MatMul op, bool biased) {
  INFO(m << " x " << k << " x " << n << ", flags " << op.transpose_a << op.transpose_b << op.accumulate << biased);
  const Matrix a = op.transpose_a ? bench.random(k, m) : bench.random(m, k);
  const Matrix b = op.transpose_b ? bench.random(n, k) : bench.random(k, n);
  const Matrix bias = biased ? bench.random(1, n) : Matrix(1, n);
  Matrix start = op.accumulate ? bench.random(m, n) : Matrix(m, n);
  op.a = bench.put(a);
  op.b = bench.put(b);
  const DType dtype = op.b_is_weight ? bench.dtype() : DType::f32;
  op.out = op.accumulate ? bench.put(start, dtype) : bench.blank(m, n, dtype);
  Matrix b_sums = bench.random(1, n);
  if (op.transpose_a && !op.transpose_b) op.b_sums = bench.put(b_sums, DType::f32);
  if (biased) op.bias = bench.put(bias, DType::f32);
  bench.run(op);
  for (Index i = 0; i < m * n; ++i) start.values[i] += bias.values[i % n];
  // A GPU may round before it adds the bias, or between the parts of a split sum. The error is then that of a
  // rounding at the size of the terms, and not of their sum.
  const bool rounds_twice = test_device() == "cuda" && dtype != DType::f32;
  const double slack = !rounds_twice ? 4e-6 : dtype == DType::f16 ? 0x1p-11 : 0x1p-8;
  CHECK(bench.error(op.out, product(a, b, op, start), slack) <= 1);
  if (!op.b_sums.given()) return;
  for (Index i = 0; i < k * n; ++i) b_sums.values[i % n] += b.values[i];
  CHECK(bench.error(op.b_sums, b_sums, 4e-6) <= 1);
}

TEST_CASE("matmuls of every form, with thin, empty and large shapes", "[kernels]") {
  on_every_backend([](Bench& bench) {
    const std::vector<std::array<Index, 3>> shapes{{1, 1, 1},    {1, 9, 5},    {7, 1, 5},     {7, 9, 1},
                                                   {1, 9, 1},    {0, 4, 3},    {4, 0, 3},     {4, 3, 0},
                                                   {17, 40, 53}, {101, 1, 16}, {277, 259, 32}};
    for (const Index gap : {3, 0}) {  // oneDNN has other kernels for dense operands
      bench.set_gap(gap);
      for (const auto& [m, k, n] : shapes) {
        check_matmul(bench, m, k, n, {.b_is_weight = true}, true);
        check_matmul(bench, m, k, n, {}, true);
        check_matmul(bench, m, k, n, {.accumulate = true}, false);
        check_matmul(bench, m, k, n, {.transpose_b = true, .b_is_weight = true}, false);
        check_matmul(bench, m, k, n, {.transpose_a = true, .accumulate = true}, false);
      }
    }
    check_matmul(bench, 48, 2100, 64, {.transpose_a = true, .accumulate = true}, false);  // threads may split the sum
  });
}

TEST_CASE("matmuls that are cut into blocks", "[kernels]") {
  on_every_backend([](Bench& bench) {
    if (bench.dtype() == DType::f16) return;    // which takes the path of f32, once it is packed
    for (const Index n : {48, 80, 104, 160}) {  // the last strip has each width
      check_matmul(bench, 151, 300, n, {}, true);
      check_matmul(bench, 151, 300, n, {.transpose_b = true, .accumulate = true}, false);
      check_matmul(bench, 151, 300, n, {.transpose_a = true, .transpose_b = true}, false);
    }
    bench.set_gap(2);  // so that pairs of bf16 are read in place
    check_matmul(bench, 151, 1100, 70, {.b_is_weight = true}, true);
    check_matmul(bench, 97, 2100, 272, {.transpose_b = true}, true);   // b is packed in parts
    check_matmul(bench, 271, 130, 1040, {.transpose_a = true}, true);  // the result is split both ways
    check_matmul(bench, 97, 2051, 80, {.transpose_a = true}, true);    // the sum has four terms
    check_matmul(bench, 97, 1030, 80, {.transpose_a = true, .accumulate = true}, false);
  });
}

TEST_CASE("matmuls on other numbers of threads", "[kernels]") {
  if (test_device() == "cuda") return;
  for (const int threads : {1, 3, 6}) {
    INFO(threads << " threads");
    const auto backend = make_cpu_backend(threads);
    for (const DType dtype : {DType::f32, DType::bf16}) {
      Bench bench(*backend, dtype);
      check_matmul(bench, 293, 70, 80, {}, true);
      check_matmul(bench, 293, 70, 400, {.transpose_b = true}, true);  // threads take panels of their own
      check_matmul(bench, 293, 70, 1040, {.transpose_a = true}, true);
      check_matmul(bench, 293, 2051, 32, {.transpose_a = true, .accumulate = true}, false);
      check_matmul(bench, 1, 70, 5, {.transpose_a = true, .accumulate = true}, false);
    }
  }
}

void check_packed_weight(Bench& bench, Index k, Index n, bool transposed) {
  INFO(k << " x " << n << ", transposed " << transposed);
  constexpr Index kRows = 97;
  const Matrix a = bench.random(kRows, k);
  const MatMul op{.a = bench.put(a),
                  .b = transposed ? bench.blank(n, k, bench.dtype()) : bench.blank(k, n, bench.dtype()),
                  .out = bench.blank(kRows, n, DType::f32),
                  .transpose_b = transposed,
                  .b_is_weight = true};
  for (int step = 0; step < 3; ++step) {
    const Matrix b = bench.random(op.b.rows, op.b.cols);
    const Matrix wanted = product(a, b, op, Matrix(kRows, n));
    bench.run(Copy{.from = bench.put(b), .to = op.b});
    bench.run(WeightsChanged{});
    for (int microbatch = 0; microbatch < 3; ++microbatch) {
      bench.run(op);
      CHECK(bench.error(op.out, wanted) <= 1);
    }
  }
}

TEST_CASE("a packed weight is packed again once it has changed", "[kernels]") {
  on_every_backend([](Bench& bench) {
    bench.set_gap(0);
    for (const bool transposed : {false, true}) check_packed_weight(bench, 64, 64, transposed);
    if (bench.dtype() == DType::f32 && test_device() != "cuda")
      check_packed_weight(bench, 2100, 272, false);  // in parts
  });
}

}  // namespace
}  // namespace vit::test
