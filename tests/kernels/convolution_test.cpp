#include <cmath>
#include <utility>

#include "kernels/cuda/backend.hpp"
#include "tests/kernels/bench.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/helpers.hpp"

namespace vit::test {
namespace {

using Result = Convolve::Result;

constexpr std::array<ConvGeometry, 10> kWindows{{
    {},
    {{1, 1, 12}, {1, 1, 3}, {1, 1, 2}, {0, 0, 0}},  // no window reaches the last input
    {{1, 1, 7}, {1, 1, 2}, {1, 1, 3}, {0, 0, 3}},   // gaps between windows, and one that is all padding
    {{1, 7, 6}, {1, 3, 3}, {1, 1, 1}, {0, 1, 1}},   // more outputs than a warp has lanes
    {{1, 6, 7}, {1, 3, 3}, {1, 2, 2}, {0, 1, 1}},
    {{1, 8, 9}, {1, 4, 4}, {1, 4, 4}, {0, 0, 0}},  // patches
    {{1, 5, 2}, {1, 2, 4}, {1, 2, 1}, {0, 0, 2}},  // a kernel that is wider than the image
    {{4, 5, 3}, {3, 2, 1}, {1, 2, 1}, {1, 0, 0}},
    {{5, 3, 6}, {2, 3, 3}, {2, 1, 3}, {0, 1, 2}},
    {{1, 3, 3}, {2, 1, 2}, {1, 1, 1}, {1, 0, 0}},  // one slice, which padding makes three
}};

// Wherever a tap meets an input: their rows in x and y.
struct Contact {
  Index x;
  Index y;
  Index tap;
};

std::vector<ConvGeometry::Sizes> points_of(const ConvGeometry::Sizes& box) {
  std::vector<ConvGeometry::Sizes> points;
  for (Index i = 0; i < box[0]; ++i) {
    for (Index j = 0; j < box[1]; ++j) {
      for (Index k = 0; k < box[2]; ++k) points.push_back({i, j, k});
    }
  }
  return points;
}

std::vector<Contact> contacts_of(const ConvGeometry& window, Index samples) {
  const auto outputs = points_of({window.output(0), window.output(1), window.output(2)});
  const auto taps = points_of(window.kernel);
  std::vector<Contact> contacts;
  for (Index y = 0; y < samples * window.outputs(); ++y) {
    for (Index tap = 0; tap < window.taps(); ++tap) {
      Index x = y / window.outputs();
      bool inside = true;
      for (std::size_t dim = 0; dim < 3; ++dim) {
        const Index at = outputs[y % window.outputs()][dim] * window.stride[dim] - window.padding[dim] + taps[tap][dim];
        inside = inside && at >= 0 && at < window.input[dim];
        x = x * window.input[dim] + at;
      }
      if (inside) contacts.push_back({x, y, tap});
    }
  }
  return contacts;
}

struct Sizes {
  Index samples;
  Index in;
  Index out;
};

struct Variant {
  bool biased = true;
  Index skipped_rows = 0;  // in front of x and y, which leaves them unaligned
  int runs = 1;            // of one routine
  bool narrow = false;     // on a GPU, y and dX are in the compute type
};

void check_convolution(Bench& bench, const ConvGeometry& window, Sizes sizes, Variant variant = {}) {
  const auto [samples, in, out] = sizes;
  INFO(window.inputs() << " inputs, " << window.taps() << " taps, " << samples << " x " << in << " x " << out);
  const Matrix x = bench.random(samples * window.inputs(), in);
  const Matrix w = bench.random(in * window.taps(), out);
  const Matrix dy = bench.random(samples * window.outputs(), out);
  const Matrix bias = variant.biased ? bench.random(1, out) : Matrix(1, out);
  Matrix y(dy.rows, out);
  Matrix dx(x.rows, in);
  Matrix dw = bench.random(w.rows, out);

  bench.set_gap(0);
  const DType result = variant.narrow && test_device() == "cuda" ? bench.dtype() : DType::f32;
  const auto blank = [&](const Matrix& like) {
    const Index rows = variant.skipped_rows + like.rows;
    return bench.blank(rows, like.cols, result).row_range({variant.skipped_rows, rows});
  };
  const auto put = [&](const Matrix& matrix) { return bench.put(matrix, DType::f32); };
  const DType type = bench.backend().convolves(bench.dtype()) ? bench.dtype() : DType::f32;
  const auto operand = [&](const Matrix& matrix) { return bench.put(matrix, type); };
  const Tensor biases = variant.biased ? put(bias) : Tensor{};
  const Convolve for_y{Result::y, window, operand(x), operand(w), blank(y), biases};
  const Convolve for_dx{Result::dx, window, blank(dx), for_y.w, operand(dy)};
  const Convolve for_dw{Result::dw, window, for_y.x, put(dw), for_dx.y};
  const CapturedGraph graph = bench.backend().captured_graph();
  for (int run = 0; run < variant.runs; ++run) {
    graph([&] {
      for (const Convolve& op : {for_y, for_dx, for_dw}) bench.run(op);
    });
  }

  for (Index i = 0; i < y.rows * out; ++i) y.values[i] = bias.values[i % out];
  for (const Contact& at : contacts_of(window, samples)) {
    for (Index i = 0; i < in; ++i) {
      for (Index o = 0; o < out; ++o) {
        y(at.y, o) += x(at.x, i) * w(i * window.taps() + at.tap, o);
        dx(at.x, i) += dy(at.y, o) * w(i * window.taps() + at.tap, o);
        dw(i * window.taps() + at.tap, o) += variant.runs * x(at.x, i) * dy(at.y, o);
      }
    }
  }
  // cuDNN rounds each result to the operands' type.
  const bool rounds = test_device() == "cuda" && type != DType::f32;
  const double slack = !rounds ? 4e-6 : type == DType::f16 ? 0x1p-10 : 0x1p-7;
  CHECK(bench.error(for_y.y, y, slack) <= 1);
  CHECK(bench.error(for_dx.x, dx, slack) <= 1);
  CHECK(bench.error(for_dw.w, dw, slack) <= 1);
}

void with_and_without_cudnn(const std::function<void(Bench&)>& test) {
  on_every_backend(test);
  if (test_device() != "cuda") return;
  INFO("without cuDNN");
  const auto backend = make_cuda_backend({.cudnn = false});
  Bench bench(*backend, DType::f32);
  test(bench);
}

TEST_CASE("a convolution and its gradients in one, two and three dimensions", "[kernels]") {
  with_and_without_cudnn([](Bench& bench) {
    for (const ConvGeometry& window : kWindows) {
      check_convolution(bench, window, {3, 3, 6});
      check_convolution(bench, window, {1, 5, 1}, {.biased = false});
    }
    check_convolution(bench, kWindows[4], {2, 1, 4});
    check_convolution(bench, kWindows[4], {2, 8, 16}, {.biased = false, .narrow = true});
    check_convolution(bench, kWindows[4], {5, 17, 35});
    check_convolution(bench, kWindows[4], {2, 3, 5}, {.skipped_rows = 1});
  });
}

TEST_CASE("a convolution with no samples or no channels", "[kernels]") {
  with_and_without_cudnn([](Bench& bench) {
    for (const Sizes sizes : {Sizes{0, 3, 5}, Sizes{2, 0, 5}, Sizes{2, 3, 0}, Sizes{0, 0, 0}}) {
      for (const bool biased : {false, true}) check_convolution(bench, kWindows[4], sizes, {.biased = biased});
    }
  });
}

TEST_CASE("a convolution can be recorded and played back", "[kernels]") {
  with_and_without_cudnn([](Bench& bench) {
    for (const ConvGeometry& window : {kWindows[4], kWindows[8]})
      check_convolution(bench, window, {2, 3, 5}, {.runs = 3});
  });
}

// x holds a few whole numbers, so many windows have a tie, and with a low mean many have nothing above zero.
void check_pooling(Bench& bench, const ConvGeometry& window, Index samples, Index channels, double mean) {
  INFO(window.inputs() << " inputs, " << window.taps() << " taps, " << samples << " x " << channels);
  Matrix x = bench.random(samples * window.inputs(), channels, 1, mean);
  for (double& value : x.values) value = std::round(value);
  const Matrix dy = bench.random(samples * window.outputs(), channels);
  Matrix y(dy.rows, channels);
  Matrix dx(x.rows, channels);
  std::vector<std::uint8_t> winners(y.values.size(), kNoWinner);
  const std::vector<Contact> contacts = contacts_of(window, samples);
  for (Index c = 0; c < channels; ++c) {
    for (const Contact& at : contacts) {
      if (x(at.x, c) <= y(at.y, c)) continue;
      y(at.y, c) = x(at.x, c);
      winners[at.y * channels + c] = static_cast<std::uint8_t>(at.tap);
    }
    for (const Contact& at : contacts)
      dx(at.x, c) += std::cmp_equal(winners[at.y * channels + c], at.tap) ? dy(at.y, c) : 0;
  }

  constexpr std::uint8_t kUnwritten = 200;
  winners.push_back(kUnwritten);  // past the end
  std::vector<std::uint8_t> got(winners.size(), kUnwritten);
  const Tensor bytes = bench.put_raw(got);
  bench.set_gap(0);
  const ReluPool forward{window, bench.put(x), bench.blank(y.rows, channels, DType::f32),
                         bytes.reshaped(y.rows, channels)};
  const ReluPoolBackward backward{window, bench.put(dy), forward.winners, bench.blank(x.rows, channels, DType::f32)};
  bench.run(forward);
  bench.run(backward);
  bench.run(Download{bytes, got.data()});
  CHECK(bench.error(forward.y, y) == 0);
  CHECK((got == winners));
  CHECK(bench.error(backward.dx, dx) <= 1);
}

TEST_CASE("pooling takes the first of the largest, and nothing that is not above zero", "[kernels]") {
  on_every_backend([](Bench& bench) {
    if (bench.dtype() != DType::f32) return;
    for (const ConvGeometry& window : kWindows) {
      check_pooling(bench, window, 3, 7, 0);
      check_pooling(bench, window, 2, 36, -1);
    }
    check_pooling(bench, kWindows[4], 2, 5, -9);
    check_pooling(bench, kWindows[4], 0, 5, 0);
    check_pooling(bench, kWindows[4], 2, 0, 0);
  });
}

}  // namespace
}  // namespace vit::test
