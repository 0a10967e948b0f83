#include <fmt/format.h>

#include <cmath>

#include "lib/engine/device_setup.hpp"
#include "lib/nn/dense.hpp"
#include "lib/parallel/matmul_cost.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/jobs.hpp"

namespace vit::test {
namespace {

// On a 2 x 3 grid, some shards of each are uneven, and some are empty.
constexpr Range kSamples{0, 5};
constexpr Index kInputs = 4;
constexpr Index kOutputs = 7;

// One rank's part of a tensor.
struct Shard {
  Range rows;
  Range cols;
  std::vector<float> values;

  float at(Index row, Index col) const { return values.at((row - rows.begin) * cols.size() + col - cols.begin); }
};

Shard drawn(std::uint32_t tensor, Range rows, Range cols) {
  Shard shard{rows, cols};
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (Index col = cols.begin; col < cols.end; ++col)
      shard.values.push_back(static_cast<float>(RandomStream{}.draw(tensor, row * 100 + col)[0]) * 0x1p-31F - 1);
  }
  return shard;
}

// Y, dX, dW and the bias's gradient.
std::vector<Shard> convolve(const Job& job, int rank, const DeviceSetup& setup, const ConvStrategy& strategy,
                            const ConvGeometry& window) {
  Context context(job.config.parallel, job.config.precision, Place(job.mesh, rank), *setup.backend, setup.connect,
                  1 << 20);
  const Place& place = context.place;
  const MatmulPlan plan(place, conv_roles(job.mesh, strategy, Overlap::windows), {kInputs}, {kOutputs}, window.taps());
  const Linear layer = make_dense(context, {"convolution"}, plan, window);
  context.allocate();
  for (const Parameter& parameter : context.parameters.all())
    context.parameters.set(parameter, drawn(parameter.spec.rows.size(), parameter.rows, parameter.cols).values);

  const auto upload = [&](const Shard& shard) {
    const Tensor tensor = context.storage.take(shard.rows.size(), shard.cols.size(), DType::f32);
    context.run(Upload{shard.values.data(), tensor});
    return tensor;
  };
  const Range samples = place.shard(kSamples, plan.multiplied.samples);
  const Shard x = drawn(1001, samples.scaled(window.inputs()), plan.x_features);
  const Shard dy = drawn(1002, samples.scaled(window.outputs()), place.shard(plan.w_cols));
  const Rows rows{kSamples, {0, window.outputs()}};
  context.parameters.expect_gradients(1);
  const Tensor y = layer.forward(rows, upload(x), context.scratch(), DType::f32);
  const Tensor dx = layer.backward(rows, upload(x), upload(dy), DType::f32, nullptr);

  // `plan-conv` prices the same plan. An all-reduce's 2 (p - 1) messages are padded to whole elements when they travel.
  const MatmulCost cost(place, plan, {kSamples, {0, window.inputs()}}, rows, true);
  for (const auto& [axes, bytes] :
       {std::pair{plan.y_exchange.whole, cost.y_sent}, {plan.x_exchange.whole, cost.dx_sent}}) {
    const Index unit = std::max<Index>(1, 2 * size_of(DType::f32) * (job.mesh.size(axes) - 1));
    CHECK(context.groups.over(axes).bytes_sent() == round_up(std::llround(bytes), unit));
  }
  CHECK(static_cast<double>(y.bytes() + dx.bytes()) == cost.activation_bytes);

  context.parameters.reduce_gradients();
  std::vector<Shard> results{{dy.rows, dy.cols, context.parameters.download(y)},
                             {x.rows, x.cols, context.parameters.download(dx)}};
  for (const Parameter& parameter : context.parameters.all())
    results.push_back({parameter.rows, parameter.cols, context.parameters.download(parameter.grad)});
  return results;
}

Index mismatches(const Shard& part, const Shard& whole) {
  Index count = 0;
  for (Index row = part.rows.begin; row < part.rows.end; ++row) {
    for (Index col = part.cols.begin; col < part.cols.end; ++col)
      count += std::abs(part.at(row, col) - whole.at(row, col)) <= 5e-5 ? 0 : 1;
  }
  return count;
}

TEST_CASE("convolution strategies match one rank in 1, 2 and 3 dimensions", "[.][8 ranks]") {
  const Job alone = job_of("");
  const Job grid = job_of("tp_mode=2d tp_size=6");
  REQUIRE(world().size() >= grid.mesh.ranks());
  if (world().rank() < grid.mesh.ranks()) {
    const World ranks = world().first(grid.mesh.ranks());
    const DeviceSetup setup = set_up_device(grid, ranks, ranks.connector(), 1, {}, 0);
    for (const ConvGeometry& window : {ConvGeometry{{1, 1, 10}, {1, 1, 3}, {1, 1, 2}, {0, 0, 1}},
                                       ConvGeometry{{1, 5, 6}, {1, 3, 2}, {1, 1, 2}, {0, 1, 0}},
                                       ConvGeometry{{3, 4, 3}, {2, 3, 2}, {2, 1, 1}, {1, 0, 0}}}) {
      const std::vector<Shard> wanted = convolve(alone, 0, setup, conv_strategies().back(), window);
      for (const Shard& whole : wanted) CHECK(std::abs(whole.values.back()) > 1e-3);
      for (const ConvStrategy& strategy : conv_strategies()) {
        const std::vector<Shard> got = convolve(grid, ranks.rank(), setup, strategy, window);
        for (std::size_t i = 0; i < wanted.size(); ++i) {
          INFO(fmt::format("{} with {} taps: {}", strategy.name, window.taps(), std::array{"Y", "dX", "dW", "db"}[i]));
          CHECK(mismatches(got[i], wanted[i]) == 0);
        }
      }
    }
  }
  world().run_or_fail_on_all_ranks([] {});
}

}  // namespace
}  // namespace vit::test
