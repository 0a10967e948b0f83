#include "lib/model/embedding.hpp"

namespace vit {

Embedding::Embedding(Context& context, const Config& config)
    : context_(context),

      stream_(context.place, config.model),
      tokens_{0, config.model.tokens()},
      patches_(context, config),
      class_token_(context.parameters.add({"vit.embeddings.cls_token",
                                           ParameterSpec::Kind::embedding,
                                           {},
                                           {config.model.hidden_size, 1, stream_.layout().features},
                                           stream_.layout().row_axes()})),
      positions_(context.parameters.add({"vit.embeddings.position_embeddings",
                                         ParameterSpec::Kind::embedding,
                                         {tokens_.size(), 1, stream_.layout().tokens},
                                         {config.model.hidden_size, 1, stream_.layout().features},
                                         stream_.layout().samples})),
      dropout_(context, config, config.model.hidden_dropout_prob, Purpose::embedding_dropout, 0) {}

void Embedding::forward(const Pass& pass, const Tensor& stream, Saved& saved) const {
  const Arena::Scope scope(context_.scratch());
  const Tensor x = patches_.forward(pass, saved);
  const Tensor class_tokens = stream_.select(x, kClassToken);
  const Tensor samples = by_sample(x, stream_.rows(pass.samples));
  context_.run(Copy{.from = class_token_.value.repeated(class_tokens.rows), .to = class_tokens});
  context_.run(
      Copy{.from = positions_.value.reshaped(1, samples.cols).repeated(samples.rows), .to = samples, .plus = samples});
  context_.run(dropout_.operation(pass, tokens_, x, stream));
}

void Embedding::backward(const Pass& pass, const Saved& saved, const Tensor& d_stream) const {
  const Arena::Scope scope(context_.scratch());
  const Tensor dx = dropout_.branch_gradient(pass, tokens_, d_stream);
  const Tensor class_tokens = stream_.select(dx, kClassToken);
  const Tensor samples = by_sample(dx, stream_.rows(pass.samples));
  context_.run(ColumnSum{samples, positions_.grad.reshaped(1, samples.cols)});
  context_.run(ColumnSum{class_tokens, class_token_.grad});
  context_.run(Zero{class_tokens});  // the class token replaced the product there
  patches_.backward(pass, saved, dx);
}

}  // namespace vit
