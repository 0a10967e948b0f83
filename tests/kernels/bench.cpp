#include "tests/kernels/bench.hpp"

#include <hwy/targets.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <set>

#include "kernels/cpu/backend.hpp"
#include "kernels/cuda/backend.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/helpers.hpp"

namespace vit::test {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

int precision_of(DType dtype) { return dtype == DType::f32 ? 24 : dtype == DType::f16 ? 11 : 8; }

std::uint32_t encode(DType dtype, double value) {
  const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(round_to(dtype, value)));
  if (dtype != DType::f16) return dtype == DType::f32 ? bits : bits >> 16U;
  const std::uint32_t sign = bits >> 31U << 15U;
  const double size = std::abs(round_to(dtype, value));
  if (!std::isfinite(size)) return sign | (std::isnan(size) ? 0x7E00U : 0x7C00U);
  const int exponent = size < 0x1p-14 ? -14 : std::ilogb(size);
  return sign | static_cast<std::uint32_t>(std::ldexp(size, 10 - exponent) + (exponent + 14) * 1024);
}

double decode(DType dtype, std::uint32_t bits) {
  if (dtype != DType::f16) return std::bit_cast<float>(dtype == DType::f32 ? bits : bits << 16U);
  const int exponent = static_cast<int>(bits >> 10U & 31U);
  const double fraction = bits & 1023U;
  double size = exponent == 0 ? fraction * 0x1p-24 : std::ldexp(1024 + fraction, exponent - 25);
  if (exponent == 31) size = fraction == 0 ? kInfinity : kNan;
  return bits >> 15U != 0 ? -size : size;
}

}  // namespace

Matrix filled(Index rows, Index cols, double value) {
  Matrix matrix(rows, cols);
  std::fill(matrix.values.begin(), matrix.values.end(), value);
  return matrix;
}

double round_to(DType dtype, double value) {
  if (value == 0 || !std::isfinite(value)) return value;
  const int exponent = std::max(std::ilogb(value), dtype == DType::f16 ? -14 : -126);
  const double step = std::ldexp(1.0, exponent + 1 - precision_of(dtype));
  const double rounded = std::nearbyint(value / step) * step;
  return std::abs(rounded) >= (dtype == DType::f16 ? 0x1p16 : 0x1p128) ? value * kInfinity : rounded;
}

double dropout_factor(const Dropout& dropout, std::uint32_t step, Index element) {
  const std::uint32_t word = dropout.random.draw(step, element / 8)[element / 2 % 4];
  const double draw = element % 2 == 0 ? word & 0xFFFFU : word >> 16U;
  return draw < std::floor(dropout.probability * 65536.0) ? 0 : 1 / (1.0 - dropout.probability);
}

Matrix Bench::random(Index rows, Index cols, double deviation, double mean) {
  Matrix matrix(rows, cols);
  std::normal_distribution<double> normal(mean, deviation);
  for (double& value : matrix.values) value = round_to(dtype_, normal(random_));
  return matrix;
}

Tensor Bench::put(const Matrix& matrix, DType dtype) {
  const Tensor whole = storage_.take(std::max<Index>(matrix.rows, 1), matrix.cols + gap_, dtype);
  std::vector<std::byte> bytes(whole.bytes());
  for (Index i = 0; i < whole.size(); ++i) {
    const bool inside = i / whole.cols < matrix.rows && i % whole.cols < matrix.cols;
    const std::uint64_t bits = encode(dtype, inside ? matrix(i / whole.cols, i % whole.cols) : kNan);
    std::memcpy(&bytes[i * size_of(dtype)], &bits, size_of(dtype));
  }
  run(Upload{bytes.data(), whole});
  return whole.row_range({0, matrix.rows}).col_range({0, matrix.cols});
}

Tensor Bench::blank(Index rows, Index cols, DType dtype) { return put(filled(rows, cols, kNan), dtype); }

Matrix Bench::get(const Tensor& tensor) {
  Matrix matrix(tensor.rows, tensor.cols);
  if (tensor.size() == 0) return matrix;
  const Tensor with_gaps{tensor.data, tensor.dtype, 1, (tensor.rows - 1) * tensor.stride + tensor.cols};
  std::vector<std::byte> bytes(with_gaps.bytes());
  run(Download{with_gaps, bytes.data()});
  for (Index r = 0; r < tensor.rows; ++r) {
    for (Index c = 0; c < tensor.cols; ++c) {
      std::uint64_t bits = 0;
      std::memcpy(&bits, &bytes[(r * tensor.stride + c) * size_of(tensor.dtype)], size_of(tensor.dtype));
      matrix(r, c) = decode(tensor.dtype, bits);
    }
  }
  return matrix;
}

double Bench::error(const Tensor& got, const Matrix& wanted, double slack) {
  if (got.rows != wanted.rows || got.cols != wanted.cols) return kInfinity;
  const Matrix values = get(got);
  double largest = 0;
  for (const double value : wanted.values) largest = std::max(largest, std::isinf(value) ? 0 : std::abs(value));
  const double least = got.dtype == DType::f16 ? 0x1p-25 : 1e-30;
  double worst = 0;
  for (std::size_t i = 0; i < wanted.values.size(); ++i) {
    if (values.values[i] == wanted.values[i]) continue;
    const double allowed = std::ldexp(std::abs(wanted.values[i]), -precision_of(got.dtype)) + slack * largest + least;
    const double error = std::abs(values.values[i] - wanted.values[i]) / allowed;
    if (std::isnan(error)) return kInfinity;
    worst = std::max(worst, error);
  }
  return worst;
}

void on_every_backend(const std::function<void(Bench&)>& test) {
  const auto in_each_type = [&](Backend& backend) {
    for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
      INFO(backend.description() << ", with " << precision_of(dtype) << " bits of precision");
      Bench bench(backend, dtype);
      test(bench);
    }
  };
  if (test_device() == "cuda") return in_each_type(*make_cuda_backend({}));
  hwy::SetSupportedTargetsForTest(0);
  std::set<std::string> seen;  // a target that was not compiled falls back on one that was
  for (std::int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= targets - 1) {
    hwy::SetSupportedTargetsForTest(targets & -targets);
    const auto backend = make_cpu_backend(2);
    if (seen.insert(backend->description()).second) in_each_type(*backend);
  }
  hwy::SetSupportedTargetsForTest(0);
}

void check_on_any_threads(const std::function<std::vector<Tensor>(Bench&)>& work) {
  const auto results_on = [&](int threads) {
    const auto backend = make_cpu_backend(threads);
    Bench bench(*backend, DType::f32);
    std::vector<std::vector<double>> results;
    for (const Tensor& result : work(bench)) results.push_back(bench.get(result).values);
    return results;
  };
  const auto alone = results_on(1);
  for (const int threads : {2, 3, 5}) CHECK((results_on(threads) == alone));
}

}  // namespace vit::test
