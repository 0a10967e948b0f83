#include "lib/nn/dense.hpp"

namespace vit {

Linear make_dense(Context& context, const DenseSpec& spec, const MatmulPlan& plan,
                  const std::optional<ConvGeometry>& window) {
  ParameterSpec weight = plan.weight_spec(spec.name + ".weight");
  ParameterSpec bias = plan.bias_spec(spec.name + ".bias");
  weight.initial = {.deviation = spec.deviation, .fixed = spec.fixed};
  weight.hub = spec.hub;
  weight.in_head = bias.in_head = spec.in_head;
  bias.hub.parts = spec.hub.parts;
  for (HubLayout::Part& part : weight.hub.parts) part.tensor += ".weight";
  for (HubLayout::Part& part : bias.hub.parts) part.tensor += ".bias";
  const Parameter& matrix = context.parameters.add(std::move(weight));
  const Parameter* vector = spec.bias ? &context.parameters.add(std::move(bias)) : nullptr;
  return {context, plan, matrix, vector, window, Adapters::make(context, plan, matrix.spec)};
}

Linear make_dense(Context& context, const DenseSpec& spec, Half half, const Split& k, const Split& n) {
  return make_dense(context, spec, {context.place, mode_roles(context.place.mesh(), half), k, n});
}

}  // namespace vit
