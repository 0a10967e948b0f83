#include "lib/model/head.hpp"

namespace vit {

Head::Head(Context& context, const Config& config)
    : context_(context),
      config_(config),
      stream_(context.place, config.model),
      norm_(context, "vit.layernorm", stream_.layout(), config.model.hidden_size, config.model.layer_norm_eps),
      classifier_(context, "classifier", Half::first, {config.model.hidden_size}, {config.model.num_labels}),
      loss_(context, classifier_.plan().y, config.model.num_labels) {}

Head::Saved Head::forward(const Pass& pass, const Tensor& stream) const {
  const Arena::Scope scope(context_.scratch());
  const Norm::Saved norm = norm_.forward(stream_.select(stream, kClassToken), pass.tape);
  const Tensor logits = classifier_.forward({pass.samples, kClassToken}, norm.y, context_.scratch(), DType::f32);
  // Labels follow the logits' rows, which in 3D are not the stream's.
  const Range samples = context_.place.shard(pass.samples, classifier_.plan().y.samples);
  const Index first = samples.begin - pass.inputs.positions.begin;
  if (!pass.training)
    context_.run(Copy{.from = logits, .to = pass.inputs.logits.row_range({first, first + logits.rows})});
  const double smoothing = pass.training ? config_.train.label_smoothing : 0;
  return {norm, loss_.forward(logits, pass.inputs.from(samples.begin), smoothing, pass.tape)};
}

void Head::backward(const Pass& pass, const Saved& saved, const Tensor& d_stream) const {
  const Arena::Scope scope(context_.scratch());
  const Tensor d_normed =
      classifier_.backward({pass.samples, kClassToken}, saved.norm.y, saved.d_logits, DType::f32, pass.stash);
  context_.run(Zero{d_stream});
  norm_.backward(saved.norm, d_normed, stream_.select(d_stream, kClassToken));
}

}  // namespace vit
