#include "lib/model/dropout.hpp"

namespace vit {

DropoutSite::DropoutSite(Context& context, const Config& config, double probability, Purpose purpose, Index layer)
    : context_(context),
      stream_(context.place, config.model),
      dropout_{static_cast<float>(probability),
               {static_cast<std::uint64_t>(config.seed), purpose, static_cast<std::uint32_t>(layer)},
               context.state.row<StepState>(0)} {}

// The rate rises from zero in the first layer to `drop_path_rate` in the last.
DropoutSite DropoutSite::after_branch(Context& context, const Config& config, Purpose elements, Purpose path,
                                      Index layer) {
  const ModelConfig& model = config.model;
  const double depth = layer == 0 ? 0 : static_cast<double>(layer) / static_cast<double>(model.num_hidden_layers - 1);
  DropoutSite site(context, config, model.hidden_dropout_prob, elements, layer);
  site.drop_path_ = DropoutSite(context, config, model.drop_path_rate * depth, path, layer).dropout_;
  return site;
}

Copy DropoutSite::operation(const Pass& pass, Range tokens, const Tensor& from, const Tensor& to,
                            const Tensor& plus) const {
  return {from, to, plus, during(pass), stream_.window({pass.samples, tokens}), pass.training ? drop_path_ : Dropout{}};
}

Tensor DropoutSite::branch_gradient(const Pass& pass, Range tokens, const Tensor& d_stream) const {
  const Copy copy = branch_gradient_operation(pass, tokens, d_stream);
  if (!copy.to.given()) return d_stream;
  context_.run(copy.reading(d_stream));
  return copy.to;
}

Copy DropoutSite::branch_gradient_operation(const Pass& pass, Range tokens, const Tensor& d_stream) const {
  if (!dropout_.active() && !drop_path_.active() && context_.compute == d_stream.dtype) return {};
  return operation(pass, tokens, {}, context_.scratch().take(d_stream.rows, d_stream.cols, context_.compute));
}

}  // namespace vit
