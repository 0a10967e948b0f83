#include "lib/models/vision/convolutions.hpp"

#include <limits>
#include <tuple>
#include <utility>

#include "lib/models/vision/shape.hpp"
#include "lib/parallel/matmul_cost.hpp"
#include "lib/parallel/relayout.hpp"

namespace vit {
namespace {

constexpr Index kStemKernel = 3;

// What sending a byte costs. It lies between cores that share memory, at about 10, and GPUs, at about 1,000.
constexpr double kFlopsPerByte = 100;

ConvGeometry square(Index input, Index kernel, Index stride, Index padding) {
  return {{1, input, input}, {1, kernel, kernel}, {1, stride, stride}, {0, padding, padding}};
}

std::vector<ConvPlan> plan_with(const ConvStrategy& strategy, const ModelConfig& model, const Place& place) {
  const Index patch = stem_patch_size(model);
  if (model.stem_channels.empty()) {
    const Range tokens = tokens_of(model);
    const Roles roles = conv_roles(place.mesh(), strategy, Overlap::none);
    return {{{place, roles, {3, patch * patch}, {model.hidden_size}}, std::nullopt, tokens, tokens, patch}};
  }
  const Roles roles = conv_roles(place.mesh(), strategy, Overlap::windows);
  std::vector<ConvPlan> plans;
  Index channels = 3;
  Index size = model.image_size;
  const auto add = [&](const ConvGeometry& window, Index outputs) {
    plans.push_back({{place, roles, {channels}, {outputs}, window.taps()},
                     window,
                     {0, window.inputs()},
                     {0, window.outputs()},
                     window.kernel[2]});
    channels = outputs;
  };
  for (const Index outputs : model.stem_channels) {
    add(square(size, kStemKernel, 1, kStemKernel / 2), outputs);
    size = pooling_after(*plans.back().window).output(2);
  }
  add(square(size, patch, patch, 0), model.hidden_size);
  return plans;
}

// A step's FLOPs and bytes, in FLOPs. The image needs no gradient.
double cost_of(const ConvStrategy& strategy, const Config& config, const Place& place) {
  const Range samples = place.shard({0, config.train.batch_size}, data_axes());
  const std::vector<ConvPlan> plans = plan_with(strategy, config.model, place);
  double flops = 0;
  double bytes = 0;
  for (std::size_t i = 0; i < plans.size(); ++i) {
    const MatmulPlan& plan = plans[i].matmul;
    const MatmulCost cost(place, plan, {samples, plans[i].x_tokens}, {samples, plans[i].y_tokens}, true);
    flops += cost.flops * (i == 0 ? 2 : 3);
    bytes += cost.y_sent + cost.dw_sent + (i == 0 ? 0 : cost.dx_sent);

    const bool last = i + 1 == plans.size();
    const Layout next = last ? residual_layout(place) : plans[i + 1].matmul.x;
    const Rows rows{samples, last ? tokens_of(config.model) : plans[i + 1].x_tokens};
    bytes += sizeof(float) * (Relayout::arriving(place, plan.y, next, rows, plan.w_cols.size()) +
                              Relayout::arriving(place, next, plan.y, rows, plan.w_cols.size()));
  }
  return flops + kFlopsPerByte * bytes;
}

}  // namespace

const ConvStrategy& chosen_conv_strategy(const Config& config, const Mesh& mesh) {
  if (const ConvStrategy* named = find_conv_strategy(config.parallel.conv_strategy)) return *named;
  const ConvStrategy* best = &conv_strategies().front();
  double least = std::numeric_limits<double>::infinity();
  for (const ConvStrategy& strategy : conv_strategies()) {
    const double cost = cost_of(strategy, config, Place(mesh, 0));
    if (cost < least) std::tie(best, least) = std::pair(&strategy, cost);
  }
  return *best;
}

std::vector<ConvPlan> plan_convolutions(const Config& config, const Place& place) {
  return plan_with(chosen_conv_strategy(config, place.mesh()), config.model, place);
}

Linear make_convolution(Context& context, const std::string& name, const ConvPlan& plan, double deviation,
                        FixedElements fixed) {
  const HubLayout hub{.shape = {plan.matmul.w_cols.size(), plan.matmul.w_rows.count, plan.side, plan.side}};
  return make_dense(context, {.name = name, .deviation = deviation, .hub = hub, .fixed = std::move(fixed)}, plan.matmul,
                    plan.window);
}

ConvGeometry pooling_after(const ConvGeometry& convolution) { return square(convolution.output(2), 3, 2, 1); }

}  // namespace vit
