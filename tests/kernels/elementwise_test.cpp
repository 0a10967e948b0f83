#include <cmath>
#include <complex>
#include <numbers>

#include "tests/kernels/bench.hpp"
#include "tests/support/catch.hpp"

namespace vit::test {
namespace {

TEST_CASE("Philox gives Random123's known answers", "[kernels]") {
  CHECK(philox({0, 0, 0, 0}, 0) == RandomWords{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8});
  CHECK(philox({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, 0x299f31d0a4093822) ==
        RandomWords{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1});
}

TEST_CASE("casts round to nearest, and keep overflow and NaN", "[kernels]") {
  on_every_backend([](Bench& bench) {
    Matrix x = bench.random(1, 0);
    x.values = {0,    1 + 0x1p-8, 1 + 3 * 0x1p-8, 1 + 0x1p-11, 1 + 3 * 0x1p-11, 65519,   65520,
                -1e9, 0x1p-25,    3 * 0x1p-25,    0x1.ffep-15, 3.4e38,          INFINITY};
    for (int i = -300; i < 200; ++i) x.values.push_back(round_to(DType::f32, std::pow(-1.0713, i)));
    x.values.push_back(NAN);
    x.cols = std::ssize(x.values);
    const Tensor narrow = bench.blank(1, x.cols, bench.dtype());
    const Tensor wide = bench.put(Matrix(1, x.cols), DType::f32);
    bench.run(Copy{.from = bench.put(x, DType::f32), .to = narrow});
    bench.run(Copy{.from = narrow, .to = wide});
    const Matrix got = bench.get(wide);
    for (Index i = 0; i + 1 < x.cols; ++i) REQUIRE(got(0, i) == round_to(bench.dtype(), round_to(DType::f32, x(0, i))));
    CHECK(std::isnan(got.values.back()));
  });
}

TEST_CASE("dropout follows the global position", "[kernels]") {
  on_every_backend([](Bench& bench) {
    const Tensor state = bench.put_raw<StepState>({{.step = 7}});
    const Dropout dropout{0.3F, {0xFEDC'BA98'F654'3210, Purpose::mlp_dropout, 3}, state.row<StepState>(0)};
    const Matrix x = bench.random(600, 37);
    Matrix wanted = bench.random(600, 37);
    const Tensor stream = bench.put(wanted, DType::f32);
    bench.run(DropoutAdd{bench.put(x), stream, stream, dropout, {5, {2, 5}, 9, 11, 61}});
    double dropped = 0;
    for (Index r = 0; r < x.rows; ++r) {
      for (Index c = 0; c < x.cols; ++c) {
        const double factor = dropout_factor(dropout, 7, ((5 + r / 3) * 9 + 2 + r % 3) * 61 + 11 + c);
        wanted(r, c) += factor * x(r, c);
        dropped += factor == 0 ? 1 : 0;
      }
    }
    CHECK(bench.error(stream, wanted) <= 1);
    CHECK(std::abs(dropped / (600 * 37) - 0.3) < 0.01);
  });
}

TEST_CASE("stochastic depth drops whole samples, by their global position", "[kernels]") {
  on_every_backend([](Bench& bench) {
    const auto* state = bench.put_raw<StepState>({{.step = 7}}).row<StepState>(0);
    const Dropout path{0.4F, {42, Purpose::mlp_path, 3}, state};
    for (const float probability : {0.0F, 0.3F}) {
      const Dropout dropout{probability, {42, Purpose::mlp_dropout, 3}, state};
      const Matrix x = bench.random(600, 21);
      Matrix wanted = bench.random(600, 21);
      const Tensor stream = bench.put(wanted, DType::f32);
      bench.run(DropoutAdd{bench.put(x), stream, stream, dropout, {5, {2, 5}, 9, 11, 61}, path});
      double dropped = 0;
      for (Index r = 0; r < x.rows; ++r) {
        const double factor = dropout_factor(path, 7, 5 + r / 3);
        dropped += factor == 0 ? 1 : 0;
        for (Index c = 0; c < x.cols; ++c)
          wanted(r, c) += factor * dropout_factor(dropout, 7, ((5 + r / 3) * 9 + 2 + r % 3) * 61 + 11 + c) * x(r, c);
      }
      CHECK(bench.error(stream, wanted) <= 1);
      CHECK(std::abs(dropped / 600 - 0.4) < 0.1);
    }
  });
}

TEST_CASE("GELU and its derivative, in both forms", "[kernels]") {
  on_every_backend([](Bench& bench) {
    for (const GeluForm form : {GeluForm::erf, GeluForm::tanh}) {
      const auto gelu = [&](double x) {
        return x / 2 *
               (1 + (form == GeluForm::erf ? std::erf(x / std::numbers::sqrt2)
                                           : std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))));
      };
      const Matrix x = bench.random(40, 53, 4);
      Matrix y = x;
      Matrix grad = x;
      Matrix twos = x;  // a gradient that adds no rounding
      std::ranges::fill(twos.values, 2);
      for (double& value : y.values) value = gelu(value);
      for (double& value : grad.values) value = (gelu(value + 1e-6) - gelu(value - 1e-6)) / 1e-6;
      const Gelu op{form, bench.put(x), bench.blank(x.rows, x.cols, bench.dtype())};
      bench.run(op);
      CHECK(bench.error(op.y, y, 2e-7) <= 1);
      const GeluBackward backward{form, op.x, bench.put(twos)};
      bench.run(backward);
      CHECK(bench.error(backward.grad, grad) <= 1);
    }
  });
}

TEST_CASE("SwiGLU and its gradient, on odd, aligned and empty shapes", "[kernels]") {
  on_every_backend([](Bench& bench) {
    const auto silu = [](double x) { return x / (1 + std::exp(-x)); };
    for (const auto& [rows, units, gap] : {std::array<Index, 3>{9, 37, 3}, {9, 24, 0}, {0, 5, 3}, {4, 0, 3}}) {
      bench.set_gap(gap);
      Matrix x = bench.random(rows, 2 * units, 3);
      if (!x.values.empty()) x(0, 0) = -128;  // e^128 overflows f32
      const Matrix dy = bench.random(rows, units);
      Matrix y = dy;
      Matrix dx = x;
      for (std::size_t i = 0; i < y.values.size(); ++i) {
        const double gate = x.values[2 * i];
        const double up = x.values[2 * i + 1];
        y.values[i] = silu(gate) * up;
        dx.values[2 * i] = dy.values[i] * up * (silu(gate + 1e-6) - silu(gate - 1e-6)) / 2e-6;
        dx.values[2 * i + 1] = dy.values[i] * silu(gate);
      }
      const SwiGlu op{bench.put(x), bench.blank(rows, units, bench.dtype())};
      bench.run(op);
      CHECK(bench.error(op.y, y) <= 1);
      for (const Tensor& to : {bench.blank(rows, 2 * units, bench.dtype()), op.x}) {
        bench.run(SwiGluBackward{op.x, bench.put(dy), to});
        CHECK(bench.error(to, dx) <= 1);
      }
    }
  });
}

// Each key head has two query heads, K and V. They are turned in place, and into tensors of their own.
void check_rope(Bench& bench, Index tokens, Index key_heads, Index dim, bool inverse) {
  const Index half = dim / 2;
  const Matrix x = bench.random(2 * tokens, key_heads * 4 * dim);
  Matrix wanted = x;
  Matrix angles(tokens, dim);
  for (Index r = 0; r < x.rows; ++r) {
    for (Index i = 0; i < half; ++i) {
      const auto turn = std::polar(1.0, (r % tokens + 11) * std::pow(100, -2.0 * i / dim));
      angles(r % tokens, i) = turn.real();
      angles(r % tokens, half + i) = turn.imag();
      for (Index head = 0; head < 3 * key_heads; ++head) {
        const Index c = (head / 3 * 4 + head % 3) * dim + i;
        const auto turned = std::complex(x(r, c), x(r, c + half)) * (inverse ? std::conj(turn) : turn);
        wanted(r, c) = turned.real();
        wanted(r, c + half) = turned.imag();
      }
    }
  }
  const Tensor fused = bench.put(x);
  const Tensor queries = bench.blank(x.rows, x.cols / 2, bench.dtype());
  const Tensor keys = bench.blank(x.rows, x.cols / 2, bench.dtype());
  Rope op{{{fused, 0, 4 * dim}, {fused, 2 * dim, 4 * dim}, {fused, 3 * dim, 4 * dim}},
          {{queries, 0, 2 * dim}, {keys, 0, 2 * dim}, {keys, dim, 2 * dim}},
          2,
          bench.put(angles, DType::f32),
          inverse};
  bench.run(op);
  op.to = op.from;
  bench.run(op);
  CHECK(bench.error(fused, wanted) <= 1);
  for (Index head = 0; head < 2 * key_heads; ++head) {
    const Tensor apart = (head % 2 == 0 ? queries : keys).col_range(Range{head / 2, head / 2 + 1}.scaled(2 * dim));
    CHECK(bench.error(apart, bench.get(fused.col_range(Range{head, head + 1}.scaled(2 * dim))), 0) == 0);
  }
}

TEST_CASE("RoPE turns element i of a head with element i + dim / 2, and back", "[kernels]") {
  on_every_backend([](Bench& bench) {
    for (const auto& [tokens, key_heads, dim] : {std::array<Index, 3>{5, 2, 38}, {3, 2, 64}, {0, 2, 8}, {5, 0, 8}}) {
      for (const Index gap : {3, 0}) {
        bench.set_gap(gap);
        for (const bool inverse : {false, true}) check_rope(bench, tokens, key_heads, dim, inverse);
      }
    }
  });
}

TEST_CASE("column sums and zeros", "[kernels]") {
  on_every_backend([](Bench& bench) {
    for (const Index rows : {0, 1, 2100}) {
      const Matrix x = bench.random(rows, 35);
      Matrix sums = bench.random(1, 35);
      const ColumnSum sum{bench.put(x), bench.put(sums, DType::f32)};
      bench.run(sum);
      for (std::size_t i = 0; i < x.values.size(); ++i) sums.values[i % 35] += x.values[i];
      CHECK(bench.error(sum.sums, sums) <= 1);
      bench.run(Zero{sum.x});
      CHECK(bench.error(sum.x, Matrix(rows, 35)) == 0);
    }
  });
}

TEST_CASE("patches are cut from the padded, cropped and flipped image", "[kernels]") {
  on_every_backend([](Bench& bench) {
    using Image = std::array<std::uint8_t, std::size_t{3} * 7 * 7>;
    std::vector<Image> images(2);
    for (std::size_t i = 0; i < 2 * sizeof(Image); ++i) images[i / sizeof(Image)][i % sizeof(Image)] = i * 37 % 256;
    const std::vector<Crop> samples{{.image = 1}, {.image = 0, .shift_x = 2, .shift_y = -1, .flip = 1}};
    const ExtractPatches op{bench.put_raw(images),
                            bench.put_raw(samples).row<Crop>(0),
                            7,
                            3,
                            {0.1F, 0.2F, 0.3F},
                            {0.5F, 0.25F, 2},
                            {-1, 4},
                            4,
                            bench.blank(10, 20, bench.dtype())};
    bench.run(op);
    Matrix wanted(10, 20);
    for (Index r = 0; r < 10; ++r) {
      const Crop& sample = samples[r / 5];
      for (Index c = 0; c < 20 && r % 5 > 0; ++c) {
        const Index channel = (4 + c) / 9;
        const Index out_x = (r % 5 - 1) % 2 * 3 + (4 + c) % 3;
        const Index y = (r % 5 - 1) / 2 * 3 + (4 + c) / 3 % 3 + sample.shift_y;
        const Index x = (sample.flip == 1 ? 6 - out_x : out_x) + sample.shift_x;
        const double byte = y < 0 || x > 6 ? 0 : images[sample.image][(channel * 7 + y) * 7 + x];
        wanted(r, c) = (byte / 255 - op.mean[channel]) / op.std[channel];
      }
    }
    CHECK(bench.error(op.patches, wanted) <= 1);
  });
}

TEST_CASE("multiplying by a matrix, a vector, a factor and a norm", "[kernels]") {
  on_every_backend([](Bench& bench) {
    const Matrix a = bench.random(9, 37);
    const Matrix b = bench.random(9, 37);
    const auto check = [&](Multiply op, const std::function<double(Index, Index)>& factor) {
      Matrix wanted = a;
      for (Index i = 0; i < a.rows * a.cols; ++i) wanted.values[i] *= factor(i / a.cols, i % a.cols);
      op.a = bench.put(a);
      op.to = op.b.given() ? bench.blank(a.rows, a.cols, DType::f32) : op.a;
      bench.run(op);
      CHECK(bench.error(op.to, wanted) <= 1);
    };
    const auto norm = [&](double squares) { return bench.put_raw<Totals>({{.grad_squares = squares}}).row<Totals>(0); };
    check({.b = bench.put(b)}, b);
    check({.b = bench.put(b, DType::f32).repeated(9), .factor = 3}, [&](Index, Index c) { return 3 * b(0, c); });
    check({.factor = 3, .norm = norm(16)}, [](Index, Index) { return 0.75; });
    check({.factor = 2e-7F, .norm = norm(0)}, [](Index, Index) { return 2; });
  });
}

}  // namespace
}  // namespace vit::test
