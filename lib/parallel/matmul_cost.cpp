#include "lib/parallel/matmul_cost.hpp"

namespace vit {

MatmulCost::MatmulCost(const Place& place, const MatmulPlan& plan, const Rows& x_rows, const Rows& y_rows, bool bias) {
  const auto real = [](Index count) { return static_cast<double>(count); };
  const auto rows = [&](const Layout& layout, const Rows& all) {
    const Rows own = layout.shard(place, all);
    return real(own.samples.size()) * real(own.tokens.size());
  };
  const auto all_reduced = [&](double bytes, const Axes& axes) {
    const int members = place.mesh().size(axes);
    return 2 * bytes * (members - 1) / members;
  };
  const double k = real(plan.x_features.size() / plan.x_exchange.unit * plan.w_rows.unit);
  const double n = real(place.shard(plan.w_cols).size());
  const double x_bytes = sizeof(float) * rows(plan.x, x_rows) * real(plan.x_features.size());
  const double y_bytes = sizeof(float) * rows(plan.y, y_rows) * n;
  flops = 2 * rows(plan.y, y_rows) * k * n;
  parameter_bytes = sizeof(float) * (k + (bias ? 1 : 0)) * n;
  activation_bytes = x_bytes + y_bytes;
  y_sent = all_reduced(y_bytes, plan.y_exchange.whole);
  dx_sent = all_reduced(x_bytes, plan.x_exchange.whole);
  dw_sent = all_reduced(parameter_bytes, data_axes() + plan.w_whole);
}

}  // namespace vit
