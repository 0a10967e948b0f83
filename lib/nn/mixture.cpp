#include "lib/nn/mixture.hpp"

#include <utility>

namespace vit {
namespace {

// The ranks that have the same rows split the router's sum. So they get its logits from one all-reduce, with the same
// bits, and choose the same experts. It takes no adapter.
Linear make_router(Context& context, const MixtureSpec& spec, Index features) {
  Roles roles = mode_roles(context.place.mesh(), Half::first);
  for (auto& [axis, duty] : roles.duties) {
    if (duty.role != Role::r) duty = {Role::k, Stored::whole};
  }
  const MatmulPlan plan(context.place, roles, {features}, {spec.experts});
  ParameterSpec weight = plan.weight_spec(spec.name + ".gate.weight");
  weight.initial.deviation = spec.deviation;
  return {context, plan, context.parameters.add(std::move(weight)), nullptr};
}

Experts make_experts(Context& context, const MixtureSpec& spec, Index features, DType term_type) {
  const std::string name = spec.name + ".experts.";
  const auto tensor = [&](std::size_t i) { return name + "*." + spec.tensors.at(i) + ".weight"; };
  ParameterSpec up = Experts::spec(context.place, name + "gate_up_proj", spec.experts, features, spec.width, 2);
  ParameterSpec down = Experts::spec(context.place, name + "down_proj", spec.experts, features, spec.width, 1);
  up.initial.deviation = down.initial.deviation = spec.deviation;
  up.hub.parts = {{tensor(0)}, {tensor(1)}};
  down.hub.parts = {{tensor(2), spec.width}};
  down.hub.transposed = false;
  const Parameter& first = context.parameters.add(std::move(up));
  return {context, first, context.parameters.add(std::move(down)), term_type};
}

}  // namespace

MixtureBranch::MixtureBranch(Context& context, StreamShape stream, const MixtureSpec& spec)
    : context_(context),
      spec_(spec),
      norm_(context, spec.norm, residual_layout(context.place), stream.features),
      rows_(context, stream.features),
      same_rows_(context.groups.over(WholeRows::free_axes(context.place))),
      router_(make_router(context, spec, stream.features)),
      experts_(make_experts(context, spec, stream.features, rows_.term_type())),
      statistic_(context.parameters.add({.name = spec.name + kLoadEnding,
                                         .kind = ParameterSpec::Kind::statistic,
                                         .cols = {spec.experts + 1},
                                         .summed = rows_.plan().multiplied.row_axes()})),
      no_dropout_(context, stream, {}) {}

MixtureBranch::Saved MixtureBranch::activate(const Pass& pass, Range tokens, const Tensor& stream) const {
  const Arena::Scope scope(context_.scratch());
  const Rows rows{pass.samples, tokens};
  Saved saved{.norm = norm_.forward(stream, pass.tape)};
  const Tensor x = rows_.gather(rows, saved.norm.y);
  saved.chosen = {router_.forward(rows, routers_part(x), pass.tape, DType::f32),
                  pass.inputs.positions_of(rows_.own(rows)), pass.tape.take(x.rows, 2 * spec_.chosen, DType::f32),
                  spec_.normalises};
  context_.run(saved.chosen);
  saved.experts =
      experts_.activate(x, saved.chosen.routes, rows_.own({{0, pass.most_samples}, tokens}).size(), pass.tape);
  return saved;
}

void MixtureBranch::add_to(const Pass& pass, Range tokens, const Saved& saved, const Tensor& stream) const {
  const Arena::Scope scope(context_.scratch());
  const Index own_tokens = saved.chosen.scores.rows;
  const Tensor sum = rows_.reduce({pass.samples, tokens}, experts_.output(saved.experts, own_tokens));
  context_.run(DropoutAdd{.from = sum, .to = stream, .plus = stream});
  if (!pass.training) return;
  const Tensor counts = context_.scratch().take(own_tokens, spec_.experts + 1, DType::f32);
  context_.run(CountRoutes{saved.chosen, shares(), counts});
  context_.add_rows(counts, statistic_.grad);
}

void MixtureBranch::backward(const Pass& pass, Range tokens, const Saved& saved, const Tensor& d_stream,
                             const DropoutAdd& next) const {
  Arena& scratch = context_.scratch();
  const Arena::Scope scope(scratch);
  const Rows rows{pass.samples, tokens};
  const Tensor dy = pass.gradient.to.given() ? pass.gradient.to : no_dropout_.branch_gradient(pass, tokens, d_stream);
  const Tensor x = rows_.gather(rows, saved.norm.y);
  const auto [dx, d_log_gates] = experts_.backward(saved.experts, x, rows_.gather(rows, dy));
  context_.run(same_rows_, all_reduce(d_log_gates));

  Tensor d_logits = scratch.take(x.rows, spec_.experts, DType::f32);
  context_.run(ChooseExpertsBackward{saved.chosen, d_log_gates, shares(), static_cast<float>(spec_.balancing),
                                     context_.state.row<StepState>(0), d_logits});
  if (context_.compute != DType::f32) {
    const Tensor wide = std::exchange(d_logits, scratch.take(x.rows, spec_.experts, context_.compute));
    context_.run(Copy{wide, d_logits});
  }
  router_.backward(rows, routers_part(x), d_logits, context_.compute, pass.stash,
                   DropoutAdd{.to = routers_part(dx), .plus = routers_part(dx)});
  norm_.backward(saved.norm, rows_.reduce(rows, dx), d_stream, next);
}

}  // namespace vit
