#include "lib/models/vit/layers.hpp"
#include "lib/models/vit/shape.hpp"
#include "lib/parallel/loss.hpp"

namespace vit {
namespace {

class Head final : public Layer {
 public:
  Head(Context& context, const Config& config)
      : context_(context),
        smoothing_(config.train.label_smoothing),
        stream_(context.place, stream_of(config.model)),
        norm_(context, {"vit.layernorm", config.model.layer_norm_eps}, stream_.layout(), config.model.hidden_size),
        classifier_(make_dense(context, {"classifier", config.model.initializer_range}, Half::first,
                               {config.model.hidden_size}, {config.model.num_labels})),
        loss_(context, classifier_.plan().y, config.model.num_labels) {}

  void forward(const Pass& pass, const Tensor& stream, std::any& saved) const override {
    const Arena::Scope scope(context_.scratch());
    auto& [norm, d_logits] = record_in<Saved>(saved);
    norm = norm_.forward(class_rows(stream_, stream), pass.tape);
    const Tensor logits = classifier_.forward({pass.samples, kClassToken}, norm.y, context_.scratch(), DType::f32);
    // Labels follow the logits' rows, which in 3D are not the stream's.
    const Range samples = context_.place.shard(pass.samples, classifier_.plan().y.samples);
    const Index first = samples.begin - pass.inputs.positions.begin;
    if (!pass.training)
      context_.run(Copy{.from = logits, .to = pass.inputs.logits.row_range({first, first + logits.rows})});
    d_logits = pass.tape.take(logits.rows, logits.cols, context_.compute);
    loss_.run(logits, pass.inputs.from(samples.begin), pass.training ? smoothing_ : 0, d_logits);
  }

  void backward(const Pass& pass, const std::any& saved, const Tensor& d_stream) const override {
    const Arena::Scope scope(context_.scratch());
    const auto& [norm, d_logits] = std::any_cast<const Saved&>(saved);
    const Tensor d_normed = classifier_.backward({pass.samples, kClassToken}, norm.y, d_logits, DType::f32, pass.stash);
    context_.run(Zero{d_stream});
    norm_.backward(norm, d_normed, class_rows(stream_, d_stream));
  }

 private:
  struct Saved {
    Norm::Saved norm;
    Tensor d_logits;
  };

  Context& context_;
  double smoothing_;
  StreamShard stream_;
  Norm norm_;
  Linear classifier_;
  Loss loss_;
};

}  // namespace

std::unique_ptr<Layer> make_vit_head(Context& context, const Config& config) {
  return std::make_unique<Head>(context, config);
}

}  // namespace vit
