// GPT-2: learned positions, LayerNorm and GELU.
#include <cmath>

#include "lib/models/common/activation.hpp"
#include "lib/models/language/causal_lm.hpp"

namespace vit {
namespace {

double embedding_dropout(const ModelConfig& model) {
  return model.embedding_dropout_prob.value_or(model.hidden_dropout_prob);
}

class Gpt2 final : public CausalLm {
 public:
  std::string type() const override { return "gpt2"; }

  std::vector<std::string> shared_keys() const override {
    std::vector<std::string> keys = language_keys();
    keys.insert(keys.end(), {"model.hidden_dropout_prob", "model.embedding_dropout_prob"});
    return keys;
  }

  void complete(Config& config) const override {
    complete_with(config, {{"hidden_act", "gelu_new"},
                           {"layer_norm_eps", "1e-5"},

                           {"hidden_dropout_prob", "0.1"},
                           {"attention_probs_dropout_prob", "0.1"}});
    require_gelu(config);
    if (config.model.hidden_size % config.model.num_attention_heads != 0) {
      throw InputError(fmt::format("{}, which must divide the width of a GPT-2, but {}",
                                   config.quote("model.num_attention_heads"), config.quote("model.hidden_size")));
    }
  }

  void read_config_of_folder(Config& config, const std::string& folder, const nlohmann::json& json) const override {
    HubSettings found(folder, json);
    found.require("scale_attn_weights", true);
    found.require("scale_attn_by_inverse_layer_idx", false);
    found.require("add_cross_attention", false);
    found.take("vocab_size", "vocab_size", 50257);
    // transformers lets the other families' names stand for GPT-2's own.
    for (const auto& [key, own, fallback] : {std::tuple{"max_position_embeddings", "n_positions", 1024},
                                             {"hidden_size", "n_embd", 768},
                                             {"num_hidden_layers", "n_layer", 12},
                                             {"num_attention_heads", "n_head", 12}})
      found.take(key, json.contains(key) ? key : own, fallback);
    found.take("intermediate_size", "n_inner");
    found.take("hidden_act", "activation_function");
    found.take("layer_norm_eps", "layer_norm_epsilon");
    found.take("initializer_range", "initializer_range");
    found.take("tie_word_embeddings", "tie_word_embeddings");
    found.take("hidden_dropout_prob", "resid_pdrop");
    found.take("attention_probs_dropout_prob", "attn_pdrop");
    if (!config.origins.contains("model.hidden_dropout_prob")) found.take("embedding_dropout_prob", "embd_pdrop", 0.1);
    fill_in_from(config, found);
    found.set("intermediate_size", 4 * config.model.hidden_size);  // which is what a null n_inner means
    fill_in(config, {found.settings.back()});
  }

  TensorNames tensor_names() const override { return {"transformer."}; }

 protected:
  TokenEmbeddingSpec embedding(const Config& config) const override {
    return {.stream = stream(config),
            .table = table(config, "transformer.wte.weight"),
            .positions_name = "transformer.wpe.weight",
            .positions = config.model.max_position_embeddings,
            .dropout = {{static_cast<std::uint64_t>(config.seed), Purpose::embedding_dropout},
                        embedding_dropout(config.model)}};
  }

  // Its weights are stored as [in, out], and c_attn has all of Q, then all of K, and then all of V.
  BlockSpec block(const Config& config, Index number) const override {
    const ModelConfig& model = config.model;
    const std::string name = fmt::format("transformer.h.{}.", number);
    const std::string qkv = name + "attn.c_attn";
    const Index width = model.hidden_size;
    const Index head_dim = width / model.num_attention_heads;
    const double deviation = model.initializer_range;
    const double to_stream = deviation / std::sqrt(2 * model.num_hidden_layers);  // so that depth adds no variance
    const HubLayout plain{.transposed = false};
    const HubLayout fused{{{qkv, head_dim, 0}, {qkv, head_dim, width}, {qkv, head_dim, 2 * width}}, false};
    BlockSpec spec{.stream = stream(config),
                   .attention = {.norm = {name + "ln_1", model.layer_norm_eps},
                                 .qkv = {qkv, deviation, true, fused},
                                 .out = {{name + "attn.c_proj", to_stream, true, plain}},
                                 .key_heads = model.num_attention_heads,
                                 .head_dim = head_dim,
                                 .causal = true},
                   .mlp = {.norm = {name + "ln_2", model.layer_norm_eps},
                           .up = {name + "mlp.c_fc", deviation, true, plain},
                           .down = {{name + "mlp.c_proj", to_stream, true, plain}},
                           .width = model.intermediate_size,
                           .gelu = gelu_form(model)}};
    spec.set_dropouts(config.seed, number, model.hidden_dropout_prob, model.attention_probs_dropout_prob, 0);
    return spec;
  }

  NormSpec final_norm(const Config& config) const override { return {"transformer.ln_f", config.model.layer_norm_eps}; }
  bool ties_by_default() const override { return true; }

  // The causal mask, and the value that it fills in.
  bool is_buffer(const std::string& tensor) const override {
    return tensor.ends_with(".attn.bias") || tensor.ends_with(".attn.masked_bias");
  }

  nlohmann::ordered_json config_json(const Config& config) const override {
    const ModelConfig& model = config.model;
    return {{"architectures", {"GPT2LMHeadModel"}},
            {"n_positions", model.max_position_embeddings},
            {"n_embd", model.hidden_size},
            {"n_layer", model.num_hidden_layers},
            {"n_head", model.num_attention_heads},
            {"n_inner", model.intermediate_size},
            {"activation_function", model.hidden_act == Activation::gelu ? "gelu" : "gelu_new"},
            {"layer_norm_epsilon", model.layer_norm_eps},
            {"resid_pdrop", model.hidden_dropout_prob},
            {"embd_pdrop", embedding_dropout(model)},
            {"attn_pdrop", model.attention_probs_dropout_prob}};
  }
};

}  // namespace

const Model& gpt2_model() {
  static const Gpt2 model;
  return model;
}

}  // namespace vit
