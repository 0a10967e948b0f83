#include <cmath>

#include "tests/kernels/bench.hpp"
#include "tests/support/catch.hpp"

namespace vit::test {
namespace {

constexpr Index kSize = 20011;
constexpr float kLr = 0.125F;
constexpr float kDecay = 0.25F;
constexpr float kScale = 8;

// Runs three steps, with clipping in the last, beside rule(element, weight, gradient, step), which gives the new
// weight.
void check_steps(Bench& bench, const std::function<Op(const Update&)>& make,
                 const std::function<double(Index, double, double, int)>& rule) {
  Matrix weight = bench.random(1, kSize);
  Update update{
      .weight = bench.put(weight, DType::f32), .rounded = bench.blank(1, kSize, bench.dtype()), .weight_decay = kDecay};
  update.ema = bench.put(Matrix(1, kSize), DType::f32);
  update.ema_decay = 0.75F;
  update.lr_factor = 0.5F;
  Matrix sum(1, kSize);  // of the weights so far, each step's counting 0.75 times as much as the next's
  double count = 0;
  Matrix average = sum;
  for (int step = 1; step <= 3; ++step) {
    const Matrix scaled = bench.random(1, kSize);
    const Tensor totals = bench.put_raw<Totals>({{}});
    update.grad = bench.put(scaled, DType::f32);
    update.max_norm = step == 1 ? 0 : step == 2 ? 1000 : 2;
    update.state =
        bench.put_raw<StepState>({{.step = static_cast<std::uint32_t>(step), .lr = 2 * kLr, .loss_scale = kScale}})
            .row<StepState>(0);
    update.totals = totals.row<Totals>(0);
    bench.run(SumSquares{update.grad, totals.row<Totals>(0)});
    bench.run(make(update));

    double squares = 0;
    for (const double value : scaled.values) squares += value * value;
    CHECK(std::abs(bench.get_raw<Totals>(totals).grad_squares / squares - 1) < 1e-6);
    const double clip = step == 3 ? 2 / (std::sqrt(squares) / kScale) : 1;
    for (Index i = 0; i < kSize; ++i) weight(0, i) = rule(i, weight(0, i), scaled(0, i) / kScale * clip, step);
    CHECK(bench.error(update.weight, weight) <= 1);
    CHECK(bench.error(update.rounded, weight) <= 1);
    count = 0.75 * count + 1;
    for (Index i = 0; i < kSize; ++i) average(0, i) = (sum(0, i) = 0.75 * sum(0, i) + weight(0, i)) / count;
    CHECK(bench.error(update.ema, average) <= 1);
    CHECK(bench.error(update.grad, Matrix(1, kSize)) == 0);
  }

  update.grad = bench.blank(1, kSize, DType::f32);
  update.totals = bench.put_raw<Totals>({{.grad_squares = INFINITY}}).row<Totals>(0);
  bench.run(make(update));
  CHECK(bench.error(update.ema, average) <= 1);
  CHECK(bench.error(update.weight, weight) <= 1);
  CHECK(bench.error(update.grad, Matrix(1, kSize)) == 0);
}

TEST_CASE("AdamW unscales, clips, and skips an overflow", "[kernels]") {
  on_every_backend([](Bench& bench) {
    Matrix mean(1, kSize);
    Matrix square(1, kSize);
    const Tensor means = bench.put(mean, DType::f32);
    const Tensor squares = bench.put(square, DType::f32);
    check_steps(
        bench, [&](const Update& update) { return AdamW{update, means, squares, 0.9, 0.999, 1e-3F}; },
        [&](Index i, double weight, double grad, int step) {
          mean(0, i) = 0.9 * mean(0, i) + 0.1 * grad;
          square(0, i) = 0.999 * square(0, i) + 0.001 * grad * grad;
          const double deviation = std::sqrt(square(0, i) / (1 - std::pow(0.999, step)));
          return weight * (1 - kLr * kDecay) - kLr * mean(0, i) / (1 - std::pow(0.9, step)) / (deviation + 1e-3);
        });
    CHECK(bench.error(means, mean) <= 1);
  });
}

TEST_CASE("SGD, with momentum and without", "[kernels]") {
  on_every_backend([](Bench& bench) {
    for (const float momentum : {0.0F, 0.5F}) {
      Matrix velocity(1, kSize);
      const Tensor velocities = momentum > 0 ? bench.put(velocity, DType::f32) : Tensor{};
      check_steps(
          bench,
          [&](const Update& update) {
            return Sgd{update, velocities, momentum};
          },
          [&](Index i, double weight, double grad, int /*step*/) {
            velocity(0, i) = momentum * velocity(0, i) + grad + kDecay * weight;
            return weight - kLr * velocity(0, i);
          });
    }
  });
}

TEST_CASE("Muon's momentum unscales and clips, and the update after it does not", "[kernels]") {
  on_every_backend([](Bench& bench) {
    Matrix mean(1, kSize);
    const Tensor means = bench.put(mean, DType::f32);
    check_steps(
        bench,
        [&](Update update) {
          bench.run(Nesterov{update, means, 0.75F});
          update.is_gradient = false;
          return Sgd{update, {}, 0};
        },
        [&](Index i, double weight, double grad, int /*step*/) {
          mean(0, i) = 0.75 * mean(0, i) + 0.25 * grad;
          return weight * (1 - kLr * kDecay) - kLr * (0.75 * mean(0, i) + 0.25 * grad);
        });
    CHECK(bench.error(means, mean) <= 1);
  });
}

}  // namespace
}  // namespace vit::test
