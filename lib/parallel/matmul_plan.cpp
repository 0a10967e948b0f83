#include "lib/parallel/matmul_plan.hpp"

namespace vit {
namespace {

Axes& axes_that_store(UnsplitOperand& operand, Stored stored) {
  if (stored == Stored::whole) return operand.whole;
  if (stored == Stored::split_on_samples) return operand.on_samples;
  return stored == Stored::split_on_tokens ? operand.on_tokens : operand.on_features;
}

}  // namespace

Roles mode_roles(const Mesh& mesh, Half half) {
  Roles roles{mesh.canonical({Axis::sep}), {}};
  for (const Axis axis : mesh.canonical(tensor_axes())) roles.duties.emplace_back(axis, mesh.duty(axis, half));
  return roles;
}

// The strategy's axes are the mode's last two. One before them splits samples if the mode has it do so.
Roles conv_roles(const Mesh& mesh, const ConvStrategy& strategy, Overlap overlap) {
  Roles roles;
  const auto add = [&](Axis axis, std::optional<Role> role) {
    if (role && mesh.size(axis) > 1) roles.duties.emplace_back(axis, Duty{*role, Stored::whole});
  };
  if (overlap == Overlap::none) roles.tokens = mesh.canonical({Axis::sep});
  if (overlap == Overlap::windows) add(Axis::sep, Role::r);
  const Axes axes = mesh.mode_axes();
  for (std::size_t i = 0; i < axes.size(); ++i) {
    if (i + 2 >= axes.size()) {
      add(axes[i], strategy.roles.at(i + 2 - axes.size()));
    } else if (mesh.duty(axes[i], Half::first).role == Role::r) {
      add(axes[i], Role::r);
    }
  }
  return roles;
}

MatmulPlan::MatmulPlan(const Place& place, const Roles& roles, const Split& k, const Split& n, Index taps) {
  const Mesh& mesh = place.mesh();
  Axes k_axes;
  Axes n_axes;
  w_whole = multiplied.tokens = roles.tokens;
  for (const auto& [axis, duty] : roles.duties) {
    const auto [role, stored] = duty;
    switch (role) {
      case Role::r:
        multiplied.samples.push_back(axis);
        (stored == Stored::whole ? w_whole : w_split).push_back(axis);
        break;
      case Role::n:
        n_axes.push_back(axis);
        axes_that_store(x_exchange, stored).push_back(axis);
        break;
      case Role::k:
        k_axes.push_back(axis);
        axes_that_store(y_exchange, stored).push_back(axis);
        break;
    }
  }

  // The axes whose role splits a dimension come first, and those that only store it split come inside them.
  const auto store = [&](UnsplitOperand& operand, const Split& features, const Axes& role_axes, Range& own) -> Layout {
    const Range units = place.shard({0, features.count}, role_axes);
    operand.units = units.size();
    operand.unit = features.unit;
    own = place.shard(units, operand.on_features).scaled(features.unit);
    return {multiplied.samples + operand.on_samples, multiplied.tokens + operand.on_tokens,
            role_axes + operand.on_features};
  };
  x = store(x_exchange, k, k_axes, x_features);
  y = store(y_exchange, n, n_axes, y_features);
  w_rows = {k.count, k.unit * taps, k_axes + w_split, mesh.canonical({Axis::sharding})};
  w_cols = {n.count, n.unit, n_axes};
  adds_bias = place.index(k_axes) == 0;
}

Layout residual_layout(const Place& place) {
  return MatmulPlan(place, mode_roles(place.mesh(), Half::first), {}, {}).x;
}

Layout logits_layout(const Place& place) { return MatmulPlan(place, mode_roles(place.mesh(), Half::first), {}, {}).y; }

}  // namespace vit
