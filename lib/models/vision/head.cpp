#include <utility>
#include "lib/models/vision/layers.hpp"
#include "lib/models/vision/patch_mean.hpp"
#include "lib/models/vision/shape.hpp"
#include "lib/parallel/loss.hpp"

namespace vit {
namespace {

// With the mean, Hugging Face has one classifier on the two vectors side by side. Here each half is a matmul.
Linear make_classifier(Context& context, const ModelConfig& model, Pooling pooling, Index half) {
  DenseSpec spec{half == 0 ? "classifier" : "classifier.patches", model.initializer_range, half == 0, {}, true};
  if (pooling == Pooling::class_token_and_mean) {
    spec.hub = {.parts = {{"classifier", model.num_labels}},
                .shape = {model.num_labels, 2 * model.hidden_size},
                .first_input = half * model.hidden_size};
  }
  return make_dense(context, spec, Half::first, {model.hidden_size}, {model.num_labels});
}

class Head final : public Layer {
 public:
  Head(Context& context, const Config& config, Pooling pooling)
      : context_(context),
        smoothing_(config.train.label_smoothing),
        stream_(context.place, stream_of(config.model)),
        norm_(context, {config.model.type + ".layernorm", config.model.layer_norm_eps}, stream_.layout(),
              config.model.hidden_size),
        classifier_(make_classifier(context, config.model, pooling, 0)),
        loss_(context, classifier_.plan().y, config.model.num_labels) {
    if (pooling == Pooling::class_token) return;
    patches_.emplace(Patches{{context, stream_of(config.model)}, make_classifier(context, config.model, pooling, 1)});
  }

  void forward(const Pass& pass, const Tensor& stream, std::any& record) const override {
    const Arena::Scope scope(context_.scratch());
    const Rows rows{pass.samples, kClassToken};
    auto& saved = record_in<Saved>(record);
    saved.norm = norm_.forward(normalised_rows(stream), pass.tape);
    const Tensor logits = classifier_.forward(rows, class_token(saved.norm.y), context_.scratch(), DType::f32);
    if (patches_) {
      saved.mean = patches_->mean.forward(pass, saved.norm.y);
      patches_->classifier.forward(rows, saved.mean, context_.scratch(), DType::f32,
                                   DropoutAdd{.to = logits, .plus = logits});
    }
    // Labels follow the logits' rows, which in 3D are not the stream's.
    const Range samples = context_.place.shard(pass.samples, classifier_.plan().y.samples);
    if (!pass.training) {
      hand_over(pass, logits, samples, pass.inputs.logits);
      hand_over(pass, class_token(saved.norm.y), stream_.rows(pass.samples).samples, pass.inputs.embeddings);
    }
    saved.d_logits = pass.tape.take(logits.rows, logits.cols, context_.compute);
    loss_.run(logits, pass.inputs.targets_of(samples), pass.training ? smoothing_ : 0, saved.d_logits);
  }

  void backward(const Pass& pass, const std::any& record, const Tensor& d_stream) const override {
    const Arena::Scope scope(context_.scratch());
    const Rows rows{pass.samples, kClassToken};
    const auto& [norm, mean, d_logits] = std::any_cast<const Saved&>(record);
    if (norm_.is_frozen() && !pass.earlier_layers_train) {
      classifier_.backward_parameters(rows, class_token(norm.y), d_logits, pass.stash);
      if (patches_) patches_->classifier.backward_parameters(rows, mean, d_logits, pass.stash);
      return;
    }
    Tensor d_normed = classifier_.backward(rows, class_token(norm.y), d_logits, DType::f32, pass.stash);
    if (patches_) {
      const Tensor d_class = std::exchange(d_normed, context_.scratch().take(d_stream.rows, d_stream.cols, DType::f32));
      context_.run(Copy{.from = d_class, .to = class_token(d_normed)});
      patches_->mean.backward(pass, patches_->classifier.backward(rows, mean, d_logits, DType::f32, pass.stash),
                              d_normed);
    }
    context_.run(Zero{d_stream});
    norm_.backward(norm, d_normed, normalised_rows(d_stream));
  }

 private:
  struct Patches {
    PatchMean mean;
    Linear classifier;
  };

  struct Saved {
    Norm::Saved norm;
    Tensor mean;
    Tensor d_logits;
  };

  // Without the mean, only the class token is normalised.
  Tensor normalised_rows(const Tensor& stream) const { return patches_ ? stream : class_rows(stream_, stream); }
  Tensor class_token(const Tensor& normalised) const { return patches_ ? class_rows(stream_, normalised) : normalised; }

  void hand_over(const Pass& pass, const Tensor& from, Range samples, const Tensor& to) const {
    const Index first = samples.begin - pass.inputs.samples.begin;
    if (to.given()) context_.run(Copy{.from = from, .to = to.row_range({first, first + from.rows})});
  }

  Context& context_;
  double smoothing_;
  StreamShard stream_;
  Norm norm_;
  Linear classifier_;
  Loss loss_;
  std::optional<Patches> patches_;
};

}  // namespace

std::unique_ptr<Layer> make_image_head(Context& context, const Config& config, Pooling pooling) {
  return std::make_unique<Head>(context, config, pooling);
}

}  // namespace vit
