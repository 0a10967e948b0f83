#include "lib/models/vision/layers.hpp"
#include "lib/models/vision/patch_embedding.hpp"
#include "lib/models/vision/shape.hpp"
#include "lib/nn/positions.hpp"

namespace vit {
namespace {

class Embedding final : public Layer {
 public:
  Embedding(Context& context, const Config& config)
      : context_(context),
        stream_(context.place, stream_of(config.model)),
        patches_(context, config),
        class_token_(add_table(config.model.type + ".embeddings.cls_token", {}, stream_.layout().row_axes(), config)),
        positions_(context, stream_of(config.model),
                   add_table(positions_name(config), {stream_.all_tokens().size(), 1, stream_.layout().tokens},
                             stream_.layout().samples, config)),
        dropout_(
            context, stream_of(config.model),
            {{static_cast<std::uint64_t>(config.seed), Purpose::embedding_dropout}, config.model.hidden_dropout_prob}) {
  }

  Range inputs_of(Range samples) const override { return patches_.images_of(samples); }

  void forward(const Pass& pass, const Tensor& stream, std::any& saved) const override {
    const Arena::Scope scope(context_.scratch());
    const Tensor x = patches_.forward(pass, record_in<PatchEmbedding::Saved>(saved));
    const Tensor class_tokens = class_rows(stream_, x);
    context_.run(Copy{.from = class_token_.value.repeated(class_tokens.rows), .to = class_tokens});
    positions_.add_to(pass, x);
    context_.run(dropout_.operation(pass, stream_.all_tokens(), x, stream));
  }

  void backward(const Pass& pass, const std::any& saved, const Tensor& d_stream) const override {
    const Arena::Scope scope(context_.scratch());
    const Tensor dx = dropout_.branch_gradient(pass, stream_.all_tokens(), d_stream);
    const Tensor class_tokens = class_rows(stream_, dx);
    positions_.backward(pass, dx);
    context_.add_rows(class_tokens, class_token_.grad);
    context_.run(Zero{class_tokens});  // the class token replaced the matmul's result there
    patches_.backward(pass, std::any_cast<const PatchEmbedding::Saved&>(saved), dx);
  }

 private:
  const Parameter& add_table(const std::string& name, const Split& rows, const Axes& summed, const Config& config) {
    return context_.parameters.add({.name = name,
                                    .kind = ParameterSpec::Kind::embedding,
                                    .rows = rows,
                                    .cols = {config.model.hidden_size, 1, stream_.layout().features},
                                    .summed = summed,
                                    .initial = {.deviation = config.model.initializer_range},
                                    .hub = {.transposed = false, .shape = {1, rows.size(), config.model.hidden_size}}});
  }

  Context& context_;
  StreamShard stream_;
  PatchEmbedding patches_;
  const Parameter& class_token_;
  Positions positions_;
  DropoutSite dropout_;
};

}  // namespace

std::unique_ptr<Layer> make_image_embedding(Context& context, const Config& config) {
  return std::make_unique<Embedding>(context, config);
}

}  // namespace vit
