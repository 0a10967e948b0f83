#include "lib/parallel/experts.hpp"

namespace vit {

// Hidden units are shared out in eights if they can be, which tensor cores need.
ParameterSpec Experts::spec(const Place& place, const std::string& name, Index experts, Index features, Index width,
                            Index columns) {
  const Mesh& mesh = place.mesh();
  const MatmulPlan plan = WholeRows::plan_at(place, features);
  const Axes units = WholeRows::free_axes(place);
  const Index unit = width % 8 == 0 && width >= Index{8} * mesh.size(units) ? 8 : 1;
  ParameterSpec spec{.name = name,
                     .kind = ParameterSpec::Kind::matrix,
                     .cols = {width / unit, unit * columns, units},
                     .summed = plan.w_whole,
                     .gathered = plan.w_split,
                     .hub = {.experts = experts},
                     .data = mesh.size(expert_axes()) > 1 ? expert_data_axes() : data_axes()};
  spec.rows = {experts, features, mesh.canonical(expert_axes()), plan.w_split + mesh.canonical({spec.zero_axis()})};
  return spec;
}

Experts::Experts(Context& context, const Parameter& up, const Parameter& down, DType term_type)
    : context_(context),
      peers_(context.groups.over(expert_axes())),
      all_experts_(up.spec.rows.count),
      experts_(context.place.shard({0, all_experts_}, expert_axes())),
      features_(up.spec.rows.unit),
      width_(down.cols.size()),
      term_type_(context.parallel.reduce_activations_in_fp32 && peers_.size() > 1 ? DType::f32 : term_type),
      up_(context, up),
      down_(context, down) {}

// A replica with fewer tokens fills its room with zeros, which as routes choose no expert.
Tensor Experts::gather(const Tensor& own, Index room, Arena& home) const {
  if (peers_.size() == 1) return own;
  const Collective gathering = all_gather(home.take(peers_.size() * room, own.cols, own.dtype), 1);
  const Tensor piece = peers_.piece(gathering);
  context_.run(Copy{own, piece.row_range({0, own.rows})});
  context_.run(Zero{piece.row_range({own.rows, room})});
  context_.run(peers_, gathering);
  return gathering.data;
}

Tensor Experts::reduce(const Tensor& all, Index tokens) const {
  const Collective scattering = reduce_scatter(all, 1);
  context_.run(peers_, scattering);
  return peers_.piece(scattering).row_range({0, tokens});
}

Tensor Experts::take_sorted(const Saved& saved, Index cols) const {
  return context_.scratch().take(saved.hidden.x.rows, cols, context_.compute);
}

void Experts::dispatch(const Saved& saved, const Tensor& own, const Tensor& sorted) const {
  const Arena::Scope scope(context_.scratch());
  context_.run(Dispatch{saved.hidden.routing, gather(own, saved.room, context_.scratch()), sorted});
}

// At worst, every token chooses as many of this rank's experts as it can.
Experts::Saved Experts::activate(const Tensor& x, const Tensor& routes, Index room, Arena& tape) const {
  const Arena::Scope scope(context_.scratch());
  const auto numbers = [&](Index count) { return tape.take(1, count, DType::i32).row<std::int32_t>(0); };
  Routing routing{gather(routes, room, tape), experts_};
  const Index most = routing.routes.rows * std::min(routing.k(), experts_.size());
  routing.offsets = numbers(experts_.size() + 1);
  routing.pairs = numbers(most);
  routing.places = numbers(routing.all_pairs());
  routing.expected_rows = routing.all_pairs() * experts_.size() / all_experts_;
  const Saved saved{{routing, tape.take(most, 2 * width_, context_.compute), tape.take(most, width_, context_.compute)},
                    room};
  context_.run(SortPairs{routing});
  const Tensor sorted = take_sorted(saved, features_);
  dispatch(saved, x, sorted);
  context_.run(GroupedMatMul{routing, sorted, up_.operand(), saved.hidden.x});
  context_.run(saved.hidden);
  return saved;
}

Tensor Experts::output(const Saved& saved, Index tokens) const {
  const Routing& routing = saved.hidden.routing;
  const Tensor y = context_.scratch().take(routing.routes.rows, features_, term_type_);
  const Arena::Scope scope(context_.scratch());
  const Tensor sorted = take_sorted(saved, features_);
  context_.run(
      GroupedMatMul{.routing = routing, .a = saved.hidden.y, .b = down_.operand(), .out = sorted, .transpose_b = true});
  context_.run(Combine{routing, sorted, y});
  return reduce(y, tokens);
}

void Experts::add_gradient(const Weight& weight, const Saved& saved, const Tensor& a, const Tensor& b) const {
  if (weight.is_frozen()) return;
  const auto [gradient, accumulate] = weight.open_gradient();
  if (!accumulate) context_.run(Zero{gradient});
  context_.run(GroupedMatMul{saved.hidden.routing, a, b, gradient, true});
  weight.close_gradient();
}

// One buffer holds the sorted rows of dY, then those of X, and then those of dX.
Experts::Gradients Experts::backward(const Saved& saved, const Tensor& x, const Tensor& dy) const {
  const auto& [routing, hidden, activation] = saved.hidden;
  const Tensor dx = context_.scratch().take(routing.routes.rows, features_, term_type_);
  const Tensor d_log_gates = context_.scratch().take(routing.routes.rows, routing.k(), DType::f32);
  const Arena::Scope scope(context_.scratch());
  const Tensor sorted = take_sorted(saved, features_);
  const Tensor d_activation = take_sorted(saved, width_);
  dispatch(saved, dy, sorted);
  context_.run(GroupedMatMul{routing, sorted, down_.operand(), d_activation});
  add_gradient(down_, saved, sorted, activation);
  context_.run(Zero{d_log_gates});
  context_.run(GatedSwiGluBackward{saved.hidden, d_activation, d_log_gates});

  if (!up_.is_frozen()) dispatch(saved, x, sorted);
  add_gradient(up_, saved, sorted, hidden);
  context_.run(GroupedMatMul{.routing = routing, .a = hidden, .b = up_.operand(), .out = sorted, .transpose_b = true});
  context_.run(Combine{routing, sorted, dx});
  return {reduce(dx, x.rows), reduce(d_log_gates, x.rows)};
}

}  // namespace vit
