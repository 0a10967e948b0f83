#include <cmath>
#include <numbers>

#include "kernels/routing.hpp"
#include "tests/kernels/bench.hpp"
#include "tests/support/catch.hpp"

namespace vit::test {
namespace {

// Of six experts, 1 to 4 are held. Every token takes expert 2, none takes expert 3, and the last token is padding.
struct RoutedTokens {
  static constexpr Index kChosen = 2;
  static constexpr Range kHeld{1, 5};

  RoutedTokens(Bench& bench, Index count) : tokens(count), routes(count, 2 * kChosen) {
    for (Index token = 0; token + 1 < tokens; ++token) {
      for (Index j = 0; j < kChosen; ++j) {
        routes(token, 2 * j) = 1 + (j == token % 2 ? 2 : std::array{0, 1, 4, 5, 1}[token % 5]);
        routes(token, 2 * j + 1) = 0.25 * static_cast<double>(1 + (token + j) % 3);
      }
    }
    for (Index expert = kHeld.begin; expert < kHeld.end; ++expert) {
      for (Index pair = 0; pair < tokens * kChosen; ++pair) {
        if (routes.values[2 * pair] == static_cast<double>(expert + 1)) sorted.push_back({pair, expert - kHeld.begin});
      }
    }
    bench.set_gap(0);
    const auto numbers = [&](Index size) {
      return bench.put_ints(std::vector<std::int32_t>(size, -7)).row<std::int32_t>(0);
    };
    routing = {bench.put(routes, DType::f32), kHeld, numbers(kHeld.size() + 1), numbers(room()), numbers(room())};
    bench.run(SortPairs{routing});
  }

  Index room() const { return tokens * kChosen; }
  Index used() const { return std::ssize(sorted); }
  Tensor used_rows(const Tensor& all) const { return all.row_range({0, used()}); }

  // The rows that are not used hold NaN.
  Tensor put_sorted(Bench& bench, Matrix rows) const {
    rows.values.resize(room() * rows.cols, NAN);
    rows.rows = room();
    return bench.put(rows);
  }

  struct Pair {
    Index number;
    Index group;
  };

  Index tokens;
  Matrix routes;
  std::vector<Pair> sorted;
  Routing routing{};
};

TEST_CASE("the router takes the likeliest experts, the lower of two equal ones, and none for padding", "[kernels]") {
  on_every_backend([](Bench& bench) {
    bench.set_gap(0);
    Matrix logits(3, 4);
    logits.values = {0, std::log(3), std::numbers::ln2, std::numbers::ln2, 0, 0, 0, 0, 1, 2, 3, 4};
    Matrix shares(1, 4);
    shares.values = {1, 0.5, 0.25, 0.25};
    for (const bool normalises : {false, true}) {
      const ChooseExperts op{bench.put(logits, DType::f32), bench.put_ints({0, 1, kPadding}),
                             bench.blank(3, 4, DType::f32), normalises};
      const CountRoutes count{op, bench.put(shares, DType::f32), bench.blank(3, 5, DType::f32)};
      bench.run(op);
      bench.run(count);
      const double first = normalises ? 5 : 8;
      const double second = normalises ? 0.5 : 0.25;
      Matrix routes(3, 4);
      routes.values = {2, 3 / first, 3, 2 / first, 1, second, 2, second, 0, 0, 0, 0};
      Matrix counts(3, 5);
      counts.values = {0, 1, 1, 0, 3.5 / 8, 1, 1, 0, 0, 0.5, 0, 0, 0, 0, 0};
      CHECK(bench.error(op.routes, routes) <= 1);
      CHECK(bench.error(count.counts, counts) <= 1);
    }
  });
}

TEST_CASE("tokens go to their experts in order, and come back as sums", "[kernels]") {
  on_every_backend([](Bench& bench) {
    for (const Index cols : {5, 24}) {
      const RoutedTokens routed(bench, 301);
      const Matrix x = bench.random(routed.tokens, cols);
      Matrix sorted(routed.used(), cols);
      Matrix sums(routed.tokens, cols);
      for (Index i = 0; i < routed.used() * cols; ++i) {
        const Index token = routed.sorted[i / cols].number / RoutedTokens::kChosen;
        sums(token, i % cols) += sorted.values[i] = x(token, i % cols);
      }
      const Dispatch dispatch{routed.routing, bench.put(x), bench.blank(routed.room(), cols, bench.dtype())};
      const Combine combine{routed.routing, dispatch.sorted, bench.blank(routed.tokens, cols, DType::f32)};
      bench.run(dispatch);
      bench.run(combine);
      CHECK(bench.error(routed.used_rows(dispatch.sorted), sorted) == 0);
      CHECK(bench.error(combine.tokens, sums) == 0);
    }
  });
}

TEST_CASE("grouped matmuls on uneven groups, of which one is empty", "[kernels]") {
  on_every_backend([](Bench& bench) {
    for (const auto& [tokens, inner, cols] : {std::array<Index, 3>{290, 16, 72}, {40, 7, 19}, {1, 8, 8}}) {
      INFO(tokens << " tokens");
      const RoutedTokens routed(bench, tokens);
      const Matrix x = bench.random(routed.used(), inner);
      const Matrix w = bench.random(RoutedTokens::kHeld.size() * inner, cols);
      const Matrix dy = bench.random(routed.used(), cols);
      Matrix y(dy.rows, cols);
      Matrix dx(x.rows, inner);
      Matrix dw = filled(w.rows, cols, 1);
      const Tensor d_weights = bench.put(dw, DType::f32);
      for (Index r = 0; r < routed.used(); ++r) {
        for (Index i = 0; i < inner * cols; ++i) {
          const Index row = routed.sorted[r].group * inner + i / cols;
          y(r, i % cols) += x(r, i / cols) * w(row, i % cols);
          dx(r, i / cols) += dy(r, i % cols) * w(row, i % cols);
          dw(row, i % cols) += x(r, i / cols) * dy(r, i % cols);
        }
      }
      const GroupedMatMul forward{routed.routing, routed.put_sorted(bench, x), bench.put(w),
                                  bench.blank(routed.room(), cols, bench.dtype())};
      const GroupedMatMul backward{routed.routing, routed.put_sorted(bench, dy),
                                   forward.b,      bench.blank(routed.room(), inner, bench.dtype()),
                                   false,          true};
      bench.run(forward);
      bench.run(backward);
      bench.run(GroupedMatMul{routed.routing, forward.a, backward.a, d_weights, true});
      CHECK(bench.error(routed.used_rows(forward.out), y) <= 1);
      CHECK(bench.error(routed.used_rows(backward.out), dx) <= 1);
      CHECK(bench.error(d_weights, dw) <= 1);
    }
  });
}

TEST_CASE("SwiGLU times each pair's gate, and its gradients", "[kernels]") {
  on_every_backend([](Bench& bench) {
    const RoutedTokens routed(bench, 23);
    const Matrix x = bench.random(routed.used(), 42);
    const Matrix dy = bench.random(routed.used(), 21);
    Matrix y(dy.rows, dy.cols);
    Matrix dx(x.rows, x.cols);
    Matrix d_log_gates(routed.tokens, RoutedTokens::kChosen);
    const GatedSwiGluBackward op{
        {routed.routing, routed.put_sorted(bench, x), bench.blank(routed.room(), y.cols, bench.dtype())},
        routed.put_sorted(bench, dy),
        bench.put(d_log_gates, DType::f32)};
    for (Index i = 0; i < std::ssize(y.values); ++i) {
      const Index pair = routed.sorted[i / y.cols].number;
      const double factor = routed.routes.values[2 * pair + 1];
      const double gate = x.values[2 * i];
      const double sigmoid = 1 / (1 + std::exp(-gate));
      y.values[i] = factor * gate * sigmoid * x.values[2 * i + 1];
      dx.values[2 * i] = factor * dy.values[i] * x.values[2 * i + 1] * sigmoid * (1 + gate * (1 - sigmoid));
      dx.values[2 * i + 1] = factor * dy.values[i] * gate * sigmoid;
      d_log_gates.values[pair] += y.values[i] * dy.values[i];
    }
    bench.run(op.forward);
    bench.run(op);
    CHECK(bench.error(routed.used_rows(op.forward.y), y) <= 1);
    CHECK(bench.error(routed.used_rows(op.forward.x), dx) <= 1);
    CHECK(bench.error(op.d_log_gates, d_log_gates, bench.dtype() == DType::f32 ? 2e-6 : 0x1p-7) <= 1);  // y is rounded
  });
}

TEST_CASE("a grouped matmul gives the same bits on any number of threads", "[kernels]") {
  check_on_any_threads([](Bench& bench) {
    const RoutedTokens routed(bench, 400);
    const Tensor x = routed.put_sorted(bench, bench.random(routed.used(), 40));
    const GroupedMatMul forward{routed.routing, x, bench.put(bench.random(160, 70)),
                                bench.blank(routed.room(), 70, bench.dtype())};
    const GroupedMatMul gradient{routed.routing, x, forward.out, bench.put(filled(160, 70, 0), DType::f32), true};
    bench.run(forward);
    bench.run(gradient);
    return std::vector{routed.used_rows(forward.out), gradient.out};
  });
}

}  // namespace
}  // namespace vit::test
