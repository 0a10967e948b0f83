#include <cmath>

#include "tests/kernels/bench.hpp"
#include "tests/support/catch.hpp"

namespace vit::test {
namespace {

constexpr Index kRows = 70;
constexpr Index kCols = 45;

struct Problem {
  double centred;  // 1 for LayerNorm, and 0 for RMSNorm
  Matrix x, gain, bias, dy;
  Matrix x_hat{kRows, kCols}, inv_std{kRows, 1}, y{kRows, kCols};
  Matrix dx{kRows, kCols}, d_gain{1, kCols}, d_bias{1, kCols};

  void forward(double eps) {
    for (Index r = 0; r < kRows; ++r) {
      double mean = 0;
      double variance = 0;
      for (Index c = 0; c < kCols; ++c) mean += centred * x(r, c) / kCols;
      for (Index c = 0; c < kCols; ++c) variance += std::pow(x(r, c) - mean, 2) / kCols;
      inv_std(r, 0) = 1 / std::sqrt(variance + eps);
      for (Index c = 0; c < kCols; ++c) {
        x_hat(r, c) = (x(r, c) - mean) * inv_std(r, 0);
        y(r, c) = x_hat(r, c) * gain(0, c) + bias(0, c);
      }
    }
  }

  // Through the whole Jacobian.
  void backward() {
    for (Index r = 0; r < kRows; ++r) {
      for (Index c = 0; c < kCols; ++c) {
        d_gain(0, c) += dy(r, c) * x_hat(r, c);
        d_bias(0, c) += dy(r, c);
        for (Index i = 0; i < kCols; ++i)
          dx(r, i) += dy(r, c) * gain(0, c) * inv_std(r, 0) *
                      ((i == c ? 1 : 0) - (centred + x_hat(r, c) * x_hat(r, i)) / kCols);
      }
    }
  }
};

void check_norm(Bench& bench, NormKind kind, bool has_bias, const std::vector<Range>& parts) {
  // A mean far from zero defeats a variance that is worked out from sums of squares.
  const bool rms = kind == NormKind::rms;
  Problem p{rms ? 0.0 : 1.0, bench.random(kRows, kCols, 2, rms ? 1 : 100), bench.random(1, kCols),
            has_bias ? bench.random(1, kCols) : Matrix(1, kCols), bench.random(kRows, kCols)};
  const auto optional = [&](const Tensor& vector, Range part) { return has_bias ? vector.col_range(part) : Tensor{}; };
  const bool split = parts.size() > 1;
  const Tensor x = bench.put(p.x, DType::f32);
  const Tensor gain = bench.put(p.gain, DType::f32);
  const Tensor bias = bench.put(p.bias, DType::f32);
  const Tensor moments = split ? bench.blank(std::ssize(parts) * kRows, kMomentCols, DType::f32) : Tensor{};
  const Tensor x_hat = bench.blank(kRows, kCols, bench.dtype());
  const Tensor y = bench.blank(kRows, kCols, bench.dtype());
  const Tensor inv_std = bench.blank(kRows, 1, DType::f32);
  for (Index i = 0; split && i < std::ssize(parts); ++i)
    bench.run(RowMoments{x.col_range(parts[i]), moments.row_range(Range{i, i + 1}.scaled(kRows))});
  for (const Range& part : parts) {
    bench.run(LayerNorm{x.col_range(part), moments, gain.col_range(part), optional(bias, part), 0.01F,
                        x_hat.col_range(part), inv_std, y.col_range(part), kind});
  }
  p.forward(0.01);
  CHECK(bench.error(x_hat, p.x_hat, 1e-5) <= 1);
  CHECK(bench.error(y, p.y, 1e-5) <= 1);
  CHECK(bench.error(inv_std, p.inv_std, 1e-5) <= 1);

  p.x_hat = bench.get(x_hat);
  p.dx = bench.random(kRows, kCols);
  p.d_gain = p.d_bias = bench.random(1, kCols);
  const Tensor dy = bench.put(p.dy);
  const Tensor dx = bench.put(p.dx, DType::f32);
  const Tensor d_gain = bench.put(p.d_gain, DType::f32);
  const Tensor d_bias = bench.put(p.d_bias, DType::f32);
  const Tensor sums = bench.put(Matrix(kRows, 2), DType::f32);
  for (const Range& part : parts) {
    const Tensor own = bench.blank(kRows, 2, DType::f32);
    bench.run(LayerNormSums{dy.col_range(part), x_hat.col_range(part), gain.col_range(part), own});
    bench.run(DropoutAdd{.from = own, .to = sums, .plus = sums});
  }
  const Tensor d_branch = bench.blank(kRows, kCols, bench.dtype());
  const Dropout dropout{0.3F, {42, Purpose::mlp_dropout, 3}, bench.put_raw<StepState>({{.step = 7}}).row<StepState>(0)};
  for (const Range& part : parts) {
    const DropoutAdd branch{
        .to = d_branch.col_range(part), .dropout = dropout, .offset = {0, {0, 1}, 1, part.begin, kCols}};
    bench.run(LayerNormBackward{dy.col_range(part), x_hat.col_range(part), inv_std, gain.col_range(part),
                                split ? sums : Tensor{}, kCols, dx.col_range(part), d_gain.col_range(part),
                                optional(d_bias, part), branch, kind});
  }
  p.backward();
  CHECK(bench.error(dx, p.dx, 1e-5) <= 1);
  CHECK(bench.error(d_gain, p.d_gain) <= 1);
  if (has_bias) CHECK(bench.error(d_bias, p.d_bias) <= 1);
  for (Index i = 0; i < kRows * kCols; ++i) p.dx.values[i] *= dropout_factor(dropout, 7, i);
  CHECK(bench.error(d_branch, p.dx, 1e-5) <= 1);
}

TEST_CASE("LayerNorm and RMSNorm on whole rows, and on uneven and empty parts", "[kernels]") {
  on_every_backend([](Bench& bench) {
    for (const NormKind kind : {NormKind::layer, NormKind::rms}) {
      for (const bool has_bias : {true, false}) {
        INFO("kind " << static_cast<int>(kind) << ", bias " << has_bias);
        check_norm(bench, kind, has_bias, {{0, kCols}});
        check_norm(bench, kind, has_bias, {{0, 0}, {0, 1}, {1, 34}, {34, kCols}, {kCols, kCols}});
      }
    }
  });
}

}  // namespace
}  // namespace vit::test
