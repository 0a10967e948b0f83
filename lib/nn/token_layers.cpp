#include "lib/nn/token_layers.hpp"

#include "lib/nn/positions.hpp"
#include "lib/parallel/vocabulary.hpp"

namespace vit {
namespace {

VocabularyTable make_table(Context& context, const TableSpec& spec, Index features, bool in_head) {
  ParameterSpec weight = VocabularyTable::spec(context.place, spec.name, spec.vocabulary, features);
  weight.initial.deviation = spec.deviation;
  weight.tied = spec.tied;
  weight.in_head = in_head;
  return {context, context.parameters.add(std::move(weight))};
}

class TokenEmbedding final : public Layer {
 public:
  TokenEmbedding(Context& context, const TokenEmbeddingSpec& spec)
      : context_(context),
        tokens_{0, spec.stream.tokens},
        padding_token_(spec.padding_token),
        table_(make_table(context, spec.table, spec.stream.features, false)),
        dropout_(context, spec.stream, spec.dropout) {
    if (spec.positions == 0) return;
    const Layout layout = residual_layout(context.place);
    positions_.emplace(context, spec.stream,
                       context.parameters.add({.name = spec.positions_name,
                                               .kind = ParameterSpec::Kind::embedding,
                                               .rows = {spec.positions},
                                               .cols = {spec.stream.features, 1, layout.features},
                                               .summed = layout.row_axes(),
                                               .initial = {.deviation = spec.table.deviation},
                                               .hub = {.transposed = false}}));
  }

  void forward(const Pass& pass, const Tensor& stream, std::any& /*saved*/) const override {
    const Arena::Scope scope(context_.scratch());
    context_.run(Copy{.from = table_.look_up({pass.samples, tokens_}, tokens_of(pass)), .to = stream});
    if (positions_) positions_->add_to(pass, stream);
    if (dropout_.during(pass).active()) context_.run(dropout_.operation(pass, tokens_, stream, stream));
  }

  void backward(const Pass& pass, const std::any& /*saved*/, const Tensor& d_stream) const override {
    const Arena::Scope scope(context_.scratch());
    const Tensor dx = dropout_.branch_gradient(pass, tokens_, d_stream);
    if (positions_) positions_->backward(pass, dx);
    table_.look_up_backward({pass.samples, tokens_}, tokens_of(pass), dx, padding_token_);
  }

 private:
  Tensor tokens_of(const Pass& pass) const {
    return pass.inputs.rows_of(pass.inputs.records, table_.multiplied_samples(pass.samples));
  }

  Context& context_;
  Range tokens_;
  Index padding_token_;
  VocabularyTable table_;
  std::optional<Positions> positions_;
  DropoutSite dropout_;
};

// In training, the logits are left until backward, which uses each chunk of them at once and keeps none.
class TokenHead final : public Layer {
 public:
  TokenHead(Context& context, const TokenHeadSpec& spec)
      : context_(context),
        tokens_{0, spec.stream.tokens},
        smoothing_(spec.label_smoothing),
        norm_(context, spec.norm, residual_layout(context.place), spec.stream.features),
        table_(make_table(context, spec.table, spec.stream.features, true)) {}

  void forward(const Pass& pass, const Tensor& stream, std::any& saved) const override {
    const Norm::Saved& norm = record_in<Norm::Saved>(saved) = norm_.forward(stream, pass.tape);
    if (!pass.training) predict(pass, norm, Gradients::none);
  }

  void backward(const Pass& pass, const std::any& saved, const Tensor& d_stream) const override {
    const Arena::Scope scope(context_.scratch());
    const auto& norm = std::any_cast<const Norm::Saved&>(saved);
    const bool goes_on = pass.earlier_layers_train || !norm_.is_frozen();
    const Tensor d_normed = predict(pass, norm, goes_on ? Gradients::table_and_x : Gradients::table);
    if (!goes_on) return;
    context_.run(Zero{d_stream});
    norm_.backward(norm, d_normed, d_stream);
  }

 private:
  using Gradients = VocabularyTable::Gradients;

  Tensor predict(const Pass& pass, const Norm::Saved& norm, Gradients gradients) const {
    const Inputs& inputs = pass.inputs;
    const Range samples = table_.multiplied_samples(pass.samples);
    float* predictions = inputs.predictions.given() ? inputs.rows_of(inputs.predictions, samples).row(0) : nullptr;
    return table_.predict({pass.samples, tokens_}, inputs.targets_of(samples), norm.y, gradients,
                          pass.training ? smoothing_ : 0, predictions);
  }

  Context& context_;
  Range tokens_;
  double smoothing_;
  Norm norm_;
  VocabularyTable table_;
};

}  // namespace

std::unique_ptr<Layer> make_token_embedding(Context& context, const TokenEmbeddingSpec& spec) {
  return std::make_unique<TokenEmbedding>(context, spec);
}

std::unique_ptr<Layer> make_token_head(Context& context, const TokenHeadSpec& spec) {
  return std::make_unique<TokenHead>(context, spec);
}

}  // namespace vit
