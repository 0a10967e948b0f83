// Llama: rotary positions, grouped key heads, RMSNorm and SwiGLU.
#include <fmt/format.h>

#include <cmath>
#include <numbers>

#include "lib/base/text.hpp"
#include "lib/models/language/causal_lm.hpp"

namespace vit {
namespace {

Index key_heads(const Config& config) {
  return config.model.num_key_value_heads.value_or(config.model.num_attention_heads);
}
Index head_dim(const Config& config) {
  return config.model.head_dim.value_or(config.model.hidden_size / config.model.num_attention_heads);
}

// Linear scaling slows all pairs. Llama 3's slows only those that turn a few times over the original context.
std::vector<double> rope_frequencies(const Config& config) {
  const ModelConfig& rope = config.model;
  std::vector<double> frequencies;
  for (Index element = 0; element < head_dim(config); element += 2) {
    const double frequency =
        std::pow(rope.rope_theta, -static_cast<double>(element) / static_cast<double>(head_dim(config)));
    const double turns =
        static_cast<double>(rope.rope_original_max_position_embeddings) * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp(
        (turns - rope.rope_low_freq_factor) / (rope.rope_high_freq_factor - rope.rope_low_freq_factor), 0.0, 1.0);
    frequencies.push_back(rope.rope_type == "linear" ? frequency / rope.rope_factor
                                                     : frequency * (kept + (1 - kept) / rope.rope_factor));
  }
  return frequencies;
}

// Published files have rope_theta and rope_scaling, and transformers 5 writes both into rope_parameters.
void take_rope(const nlohmann::json& json, HubSettings& found) {
  nlohmann::json rope = nlohmann::json::object();
  for (const char* field : {"rope_theta", "partial_rotary_factor"}) {
    if (json.contains(field)) rope[field] = json[field];
  }
  for (const char* field : {"rope_parameters", "rope_scaling"}) {
    if (!json.contains(field) || json[field].is_null()) continue;
    if (!json[field].is_object()) throw InputError(fmt::format("{}: {} must be an object", found.path(), field));
    rope.update(json[field]);
  }
  if (rope.contains("rope_theta")) found.set("rope_theta", rope["rope_theta"]);
  if (rope.value("partial_rotary_factor", nlohmann::json(1)) != 1)
    throw InputError(found.path() + ": partial_rotary_factor must be 1");
  const std::string kind = text_of(rope.value("rope_type", rope.value("type", nlohmann::json("default"))));
  if (kind == "default") return;
  if (kind != "llama3" && kind != "linear")
    throw InputError(
        fmt::format("{}: rope_type must be default, linear or llama3, and is {}", found.path(), printable(kind)));
  found.set("rope_type", kind);
  for (const std::string field :
       {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"}) {
    if (kind == "linear" && field != "factor") break;
    if (!rope.contains(field)) throw InputError(fmt::format("{}: the {} scaling lacks {}", found.path(), kind, field));
    found.set("rope_" + field, rope[field]);
  }
}

class Llama final : public CausalLm {
 public:
  std::string type() const override { return "llama"; }

  std::vector<std::string> shared_keys() const override {
    std::vector<std::string> keys = language_keys();
    for (const char* key : {"num_key_value_heads", "head_dim", "rope_theta", "rope_type", "rope_factor",
                            "rope_low_freq_factor", "rope_high_freq_factor", "rope_original_max_position_embeddings",
                            "attention_bias", "mlp_bias", "pad_token_id"})
      keys.push_back(std::string("model.") + key);
    return keys;
  }

  void complete(Config& config) const override {
    complete_with(config, {{"hidden_act", "silu"}, {"layer_norm_eps", "1e-6"}});
    const auto require = [&](bool holds, const char* key, const char* rule, const char* other) {
      if (!holds) throw InputError(fmt::format("{}, but {} when {}", config.quote(key), rule, config.quote(other)));
    };
    const ModelConfig& model = config.model;
    require(config.model.hidden_act == Activation::silu, "model.hidden_act", "must be silu", "model.type");
    require(config.model.num_attention_heads % key_heads(config) == 0, "model.num_key_value_heads",
            "must divide the number of heads", "model.num_attention_heads");
    require(model.rope_low_freq_factor < model.rope_high_freq_factor, "model.rope_low_freq_factor", "must be lower",
            "model.rope_high_freq_factor");
    for (const char* key :
         {"model.rope_low_freq_factor", "model.rope_high_freq_factor", "model.rope_original_max_position_embeddings"}) {
      const bool is_linear = model.rope_type == "linear";
      warn_unless_used(config, model.rope_factor != 1 && !is_linear, key,
                       is_linear ? "model.rope_type" : "model.rope_factor");
    }
    if (model.hidden_size % model.num_attention_heads != 0) {
      config.warnings.push_back(
          fmt::format("{} and {}, but transformers 5 loads a Llama only if its heads divide its width",
                      config.quote("model.hidden_size"), config.quote("model.num_attention_heads")));
    }
    if (head_dim(config) == 0 || head_dim(config) % 2 != 0) {
      const std::string cause =
          model.head_dim ? config.quote("model.head_dim")
                         : config.quote("model.hidden_size") + " and " + config.quote("model.num_attention_heads");
      throw InputError(fmt::format("{}, so a head has {} features, but the rotary embedding turns them in pairs", cause,
                                   head_dim(config)));
    }
  }

  void read_config_of_folder(Config& config, const std::string& folder, const nlohmann::json& json) const override {
    HubSettings found(folder, json);
    for (const auto& [field, fallback] : {std::pair{"vocab_size", 32000},
                                          {"max_position_embeddings", 2048},
                                          {"hidden_size", 4096},
                                          {"num_hidden_layers", 32},
                                          {"num_attention_heads", 32},
                                          {"intermediate_size", 11008}})
      found.take(field, field, fallback);
    for (const char* field : {"num_key_value_heads", "head_dim", "hidden_act", "initializer_range",
                              "tie_word_embeddings", "attention_bias", "mlp_bias"})
      found.take(field, field);
    found.take("layer_norm_eps", "rms_norm_eps");
    found.take("attention_probs_dropout_prob", "attention_dropout");
    if (json.value("pad_token_id", nlohmann::json()) != -1)
      found.take("pad_token_id", "pad_token_id");  // -1 is an old "none"
    take_rope(json, found);
    fill_in_from(config, found);
  }

 protected:
  TokenEmbeddingSpec embedding(const Config& config) const override {
    if (config.model.vocab_size) {  // which the data may have set since `complete`
      require_at_most(config, config.model.pad_token_id.value_or(0) + 1, "model.pad_token_id", *config.model.vocab_size,
                      "model.vocab_size");
    }
    return {.stream = stream(config),
            .table = table(config, "model.embed_tokens.weight"),
            .padding_token = config.model.pad_token_id.value_or(-1)};
  }

  BlockSpec block(const Config& config, Index number) const override {
    const ModelConfig& model = config.model;
    const std::string name = fmt::format("model.layers.{}.", number);
    const Index group = model.num_attention_heads / key_heads(config);
    const Index dim = head_dim(config);
    const double deviation = model.initializer_range;
    const HubLayout qkv{
        {{name + "self_attn.q_proj", group * dim}, {name + "self_attn.k_proj", dim}, {name + "self_attn.v_proj", dim}}};
    const HubLayout gate_up{{{name + "mlp.gate_proj"}, {name + "mlp.up_proj"}}};
    BlockSpec spec{.stream = stream(config),
                   .attention = {.norm = {name + "input_layernorm", model.layer_norm_eps, NormKind::rms},
                                 .qkv = {name + "self_attn.qkv_proj", deviation, model.attention_bias, qkv},
                                 .out = {{name + "self_attn.o_proj", deviation, model.attention_bias}},
                                 .key_heads = key_heads(config),
                                 .group = group,
                                 .head_dim = dim,
                                 .causal = true,
                                 .rope_frequencies = rope_frequencies(config)},
                   .mlp = {.norm = {name + "post_attention_layernorm", model.layer_norm_eps, NormKind::rms},
                           .up = {name + "mlp.gate_up_proj", deviation, model.mlp_bias, gate_up},
                           .down = {{name + "mlp.down_proj", deviation, model.mlp_bias}},
                           .width = model.intermediate_size}};
    spec.set_dropouts(config.seed, number, 0, model.attention_probs_dropout_prob, 0);
    return spec;
  }

  NormSpec final_norm(const Config& config) const override {
    return {"model.norm", config.model.layer_norm_eps, NormKind::rms};
  }
  bool ties_by_default() const override { return false; }
  std::string backbone() const override { return "model."; }
  bool is_buffer(const std::string& tensor) const override { return tensor.ends_with("rotary_emb.inv_freq"); }

  nlohmann::ordered_json config_json(const Config& config) const override {
    const ModelConfig& model = config.model;
    nlohmann::ordered_json json{{"architectures", {"LlamaForCausalLM"}},
                                {"max_position_embeddings", model.max_position_embeddings},
                                {"hidden_size", model.hidden_size},
                                {"num_hidden_layers", model.num_hidden_layers},
                                {"num_attention_heads", model.num_attention_heads},
                                {"num_key_value_heads", key_heads(config)},
                                {"head_dim", head_dim(config)},
                                {"intermediate_size", model.intermediate_size},
                                {"hidden_act", "silu"},
                                {"rms_norm_eps", model.layer_norm_eps},
                                {"attention_dropout", model.attention_probs_dropout_prob},
                                {"attention_bias", model.attention_bias},
                                {"mlp_bias", model.mlp_bias},
                                {"pad_token_id", nullptr},
                                {"rope_theta", model.rope_theta}};
    if (model.pad_token_id) json["pad_token_id"] = *model.pad_token_id;
    if (model.rope_factor == 1) return json;
    json["rope_scaling"] = {{"rope_type", model.rope_type}, {"factor", model.rope_factor}};
    if (model.rope_type == "linear") return json;
    json["rope_scaling"].update({{"low_freq_factor", model.rope_low_freq_factor},
                                 {"high_freq_factor", model.rope_high_freq_factor},
                                 {"original_max_position_embeddings", model.rope_original_max_position_embeddings}});
    return json;
  }
};

}  // namespace

const Model& llama_model() {
  static const Llama model;
  return model;
}

}  // namespace vit
