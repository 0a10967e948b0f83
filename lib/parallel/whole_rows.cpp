#include "lib/parallel/whole_rows.hpp"

#include <ranges>

namespace vit {

MatmulPlan WholeRows::plan_at(const Place& place, Index features) {
  return {place, mode_roles(place.mesh(), Half::first), {features}, {}};
}

Axes WholeRows::free_axes(const Place& place) {
  const MatmulPlan plan = plan_at(place, 1);
  return place.mesh().canonical(plan.w_rows.axes - plan.w_split + plan.w_cols.axes);
}

WholeRows::WholeRows(Context& context, Index features)
    : context_(context),
      plan_(plan_at(context.place, features)),
      features_(features),
      term_type_(context.parallel.reduce_activations_in_fp32 && !free_axes(context.place).empty() ? DType::f32
                                                                                                  : context.compute) {
  const auto features_under = [&](const Axes& axes) { return context.place.shard({0, features_}, axes).size(); };
  for (Axes axes = plan_.x.features; !axes.empty(); axes.pop_back()) {
    const UnsplitOperand inner{.on_features = {axes.back()}, .units = features_under(axes - Axes{axes.back()})};
    hops_.push_back({{context, plan_.x, inner}, features_under(axes)});
  }
  UnsplitOperand rows = plan_.x_exchange;
  rows.on_features = {};
  rows.units = features_;
  hops_.push_back({{context, plan_.multiplied, rows}, features_});
}

Tensor WholeRows::gather(const Rows& rows, Tensor x) const {
  for (const auto& [exchange, features] : hops_)
    x = exchange.finish_gather(exchange.start_gather(rows, x, context_.scratch()));
  return x;
}

Tensor WholeRows::reduce(const Rows& rows, Tensor term) const {
  for (const auto& hop : std::views::reverse(hops_)) {
    const Tensor stored{.rows = plan_.x.shard(context_.place, rows).size(), .cols = hop.stored_features};
    term = hop.exchange.finish_reduce(hop.exchange.start_reduce(rows, term, stored));
  }
  return term;
}

}  // namespace vit
