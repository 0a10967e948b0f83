#include "lib/nn/block.hpp"

namespace vit {
namespace {

template <class Mlp>
class Block final : public Layer {
 public:
  Block(Context& context, const BlockSpec& spec, const auto& mlp)
      : context_(context),
        tokens_{0, spec.stream.tokens},
        attention_(context, spec.stream, spec.attention),
        mlp_(context, spec.stream, mlp) {}

  void forward(const Pass& pass, const Tensor& stream, std::any& saved) const override {
    recompute(pass, stream, saved);
    mlp_.add_to(pass, tokens_, record_in<Saved>(saved).mlp, stream);
  }

  void recompute(const Pass& pass, const Tensor& stream, std::any& saved) const override {
    record_in<Saved>(saved) = {attention_.forward(pass, stream), mlp_.activate(pass, tokens_, stream)};
  }

  void backward(const Pass& pass, const std::any& saved, const Tensor& d_stream) const override {
    const Arena::Scope scope(context_.scratch());
    const auto& [attention, mlp] = std::any_cast<const Saved&>(saved);
    const DropoutAdd gradient = attention_.gradient_operation(pass, d_stream);
    mlp_.backward(pass, tokens_, mlp, d_stream, gradient);
    attention_.backward(pass, attention, gradient, d_stream);
  }

  std::optional<DropoutAdd> gradient_operation(const Pass& pass) const override {
    return mlp_.gradient_operation(pass, tokens_);
  }

 private:
  struct Saved {
    AttentionBranch::Saved attention;
    Mlp::Saved mlp;
  };

  Context& context_;
  Range tokens_;
  AttentionBranch attention_;
  Mlp mlp_;
};

}  // namespace

void BlockSpec::set_dropouts(Index seed, Index number, double hidden, double probabilities, double path) {
  const auto spec = [&](Purpose purpose, double probability) {
    return DropoutSpec{{static_cast<std::uint64_t>(seed), purpose, static_cast<std::uint32_t>(number)}, probability};
  };
  attention.probability_dropout = spec(Purpose::attention_dropout, probabilities);
  attention.out.dropout = spec(Purpose::attention_output_dropout, hidden);
  attention.out.drop_path = spec(Purpose::attention_path, path);
  mlp.down.dropout = spec(Purpose::mlp_dropout, hidden);
  mlp.down.drop_path = spec(Purpose::mlp_path, path);
}

double BlockSpec::multiplications() const {
  const Index queries = attention.key_heads * attention.group * attention.head_dim;
  const Index weights =
      2 * (queries + attention.key_heads * attention.head_dim) +
      (mixture ? 3 * mixture->chosen * mixture->width + mixture->experts : (mlp.gelu ? 2 : 3) * mlp.width);
  return static_cast<double>(weights) * static_cast<double>(stream.features) +
         static_cast<double>(queries) * static_cast<double>(stream.tokens) * (attention.causal ? 1 : 2);
}

LayerSpec block_layer(const BlockSpec& spec, Index number) {
  if (spec.mixture)
    return {[spec](Context& context) {
              return std::make_unique<Block<MixtureBranch>>(context, spec, spec.mixture.value());
            },
            number};
  return {[spec](Context& context) { return std::make_unique<Block<MlpBranch>>(context, spec, spec.mlp); }, number};
}

}  // namespace vit
