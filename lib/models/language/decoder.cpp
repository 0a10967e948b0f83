// Llama's decoder, with rotary positions, grouped key heads, RMSNorm and SwiGLU, and the families that vary it.
#include <fmt/format.h>

#include <deque>
#include <nlohmann/json.hpp>

#include "lib/base/error.hpp"
#include "lib/base/text.hpp"
#include "lib/models/language/causal_lm.hpp"
#include "lib/models/language/rope.hpp"

namespace vit {
namespace {

enum class Biases : std::uint8_t { none, qkv, attention_by_key, all_by_keys };

// How config.json asks for a sliding window: by its size alone, or with use_sliding_window, and then maybe by layer.
enum class Window : std::uint8_t { never, sized, switched, by_layer };

enum class Mlp : std::uint8_t { dense, mixtral, qwen_experts };

struct Family {
  const char* type;
  const char* architecture;
  Biases biases;
  bool head_norms;
  Window window;
  Mlp mlp;
  const char* defaults;  // transformers' for fields that a config.json leaves out, where they are not ours
  std::map<std::string, std::string> own_defaults;  // of our keys
};

const std::vector<Family>& families() {
  // clang-format off
  static const std::vector<Family> table{
      {"llama",     "Llama",    Biases::all_by_keys,      false, Window::never,    Mlp::dense,
       R"({"max_position_embeddings": 2048})"},
      {"mistral",   "Mistral",  Biases::none,             false, Window::sized,    Mlp::dense,
       R"({"max_position_embeddings": 131072, "intermediate_size": 14336, "num_key_value_heads": 8,
           "sliding_window": 4096})"},
      {"qwen2",     "Qwen2",    Biases::qkv,              false, Window::by_layer, Mlp::dense,
       R"({"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "sliding_window": 4096})"},
      {"qwen3",     "Qwen3",    Biases::attention_by_key, true,  Window::by_layer, Mlp::dense,
       R"({"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "sliding_window": 4096})",
       {{"head_dim", "128"}}},
      {"mixtral",   "Mixtral",  Biases::none,             false, Window::sized,    Mlp::mixtral,
       R"({"max_position_embeddings": 131072, "intermediate_size": 14336, "num_key_value_heads": 8})",
       {{"layer_norm_eps", "1e-5"}, {"rope_theta", "1000000"}, {"norm_topk_prob", "true"}}},
      {"qwen3_moe", "Qwen3Moe", Biases::attention_by_key, true,  Window::switched, Mlp::qwen_experts,
       R"({"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 24, "intermediate_size": 6144,
           "num_key_value_heads": 4, "sliding_window": 4096, "num_experts": 128, "num_experts_per_tok": 8,
           "moe_intermediate_size": 768})"},
  };
  // clang-format on
  return table;
}

constexpr const char* kCommonDefaults = R"({"vocab_size": 32000, "max_position_embeddings": 32768, "hidden_size": 4096,
    "num_hidden_layers": 32, "num_attention_heads": 32, "intermediate_size": 11008, "max_window_layers": 28})";

Index key_heads(const Config& config) {
  return config.model.num_key_value_heads.value_or(config.model.num_attention_heads);
}

Index head_dim(const Config& config) {
  return config.model.head_dim.value_or(config.model.hidden_size / config.model.num_attention_heads);
}

Index window_of(const ModelConfig& model, Index layer) {
  return std::ranges::count(model.full_attention_layers, layer) > 0 ? 0 : model.sliding_window.value_or(0);
}

// Sets a key to the list of the layers that `has` accepts.
void take_layers(Config& config, const char* key, const std::string& origin, const std::function<bool(Index)>& has) {
  Setting layers{key, origin, Setting::Form::list};
  for (Index layer = 0; layer < config.model.num_hidden_layers; ++layer) {
    if (has(layer)) layers.items.push_back(std::to_string(layer));
  }
  fill_in(config, {layers});
}

class Decoder final : public CausalLm {
 public:
  explicit Decoder(const Family& family) : family_(family) {}

  std::string type() const override { return family_.type; }

  std::vector<std::string> shared_keys() const override {
    std::vector<std::string> keys = language_keys();
    std::ranges::move(rope_keys(), std::back_inserter(keys));
    for (const std::string& field : own_fields()) keys.push_back("model." + field);
    keys.insert(keys.end(), {"model.num_key_value_heads", "model.head_dim", "model.pad_token_id"});
    if (family_.window != Window::never) keys.emplace_back("model.sliding_window");
    if (family_.window == Window::by_layer) keys.emplace_back("model.full_attention_layers");
    if (family_.mlp == Mlp::qwen_experts) keys.emplace_back("model.mlp_only_layers");
    if (family_.mlp != Mlp::dense)
      keys.insert(keys.end(), {"model.num_experts", "model.norm_topk_prob", "parallel.ep_size"});
    return keys;
  }

  void complete(Config& config) const override {
    std::map<std::string, std::string> defaults = family_.own_defaults;
    defaults.insert({{"hidden_act", "silu"}, {"layer_norm_eps", "1e-6"}});
    complete_with(config, defaults);
    const auto require = [&](bool holds, const char* key, const char* rule, const char* other) {
      if (!holds) throw InputError(fmt::format("{}, but {} when {}", config.quote(key), rule, config.quote(other)));
    };
    const ModelConfig& model = config.model;
    const auto exist = [&](const std::vector<Index>& layers) {
      return layers.empty() || std::ranges::max(layers) < model.num_hidden_layers;
    };
    require(model.hidden_act == Activation::silu, "model.hidden_act", "must be silu", "model.type");
    require(model.num_attention_heads % key_heads(config) == 0, "model.num_key_value_heads",
            "must divide the number of heads", "model.num_attention_heads");
    require(model.num_experts_per_tok <= model.num_experts, "model.num_experts_per_tok", "must be lower",
            "model.num_experts");
    require(family_.mlp != Mlp::mixtral || model.norm_topk_prob, "model.norm_topk_prob", "must be true", "model.type");
    require(exist(model.mlp_only_layers), "model.mlp_only_layers", "must count from 0", "model.num_hidden_layers");
    require(exist(model.full_attention_layers), "model.full_attention_layers", "must count from 0",
            "model.num_hidden_layers");
    check_rope(config);
    if (type() == "llama" && model.hidden_size % model.num_attention_heads != 0) {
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

  Index expert_layers(const Config& config) const override {
    Index count = 0;
    for (Index layer = 0; layer < config.model.num_hidden_layers; ++layer)
      count += has_experts(config.model, layer) ? 1 : 0;
    return count;
  }

  void read_config_of_folder(Config& config, const std::string& folder, const nlohmann::json& given) const override {
    nlohmann::json json = nlohmann::json::parse(kCommonDefaults);
    json.update(nlohmann::json::parse(family_.defaults));
    json.update(given);
    HubSettings found(folder, json);
    found.require("quantization_config", nullptr);
    found.require("router_jitter_noise", 0);
    found.require("is_causal", true);
    for (const char* field : {"vocab_size", "max_position_embeddings", "hidden_size", "num_hidden_layers",
                              "num_attention_heads", "intermediate_size", "num_key_value_heads", "head_dim",
                              "hidden_act", "initializer_range", "tie_word_embeddings"})
      found.take(field, field);
    for (const std::string& field : own_fields()) found.take(field, field);
    found.take("layer_norm_eps", "rms_norm_eps");
    found.take("attention_probs_dropout_prob", "attention_dropout");
    if (json["pad_token_id"] != -1) found.take("pad_token_id", "pad_token_id");  // -1 is an old "none"
    if (family_.mlp != Mlp::dense)
      found.take("num_experts", json.contains("num_local_experts") ? "num_local_experts" : "num_experts");
    if (family_.mlp == Mlp::qwen_experts) found.take("norm_topk_prob", "norm_topk_prob");
    const bool slides =
        family_.window == Window::sized || (family_.window != Window::never && json["use_sliding_window"] == true);
    if (slides) found.take("sliding_window", "sliding_window");
    take_rope(json, found);
    fill_in_from(config, found);
    take_lists_of_layers(config, json, found.path(), slides && !json["sliding_window"].is_null());
  }

  // transformers 5 has these names in memory, and saves them if it is asked to.
  TensorNames tensor_names() const override {
    if (family_.mlp != Mlp::mixtral) return {"model."};
    return {"model.",
            {{".block_sparse_moe.", ".mlp."}, {".w1.", ".gate_proj."}, {".w3.", ".up_proj."}, {".w2.", ".down_proj."}}};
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
    const auto norm = [&](const char* own) { return NormSpec{name + own, model.layer_norm_eps, NormKind::rms}; };
    const HubLayout qkv{
        {{name + "self_attn.q_proj", group * dim}, {name + "self_attn.k_proj", dim}, {name + "self_attn.v_proj", dim}}};
    const HubLayout gate_up{{{name + "mlp.gate_proj"}, {name + "mlp.up_proj"}}};
    BlockSpec spec{.stream = stream(config),
                   .attention = {.norm = norm("input_layernorm"),
                                 .qkv = {name + "self_attn.qkv_proj", deviation,
                                         model.attention_bias || family_.biases == Biases::qkv, qkv},
                                 .out = {{name + "self_attn.o_proj", deviation, model.attention_bias}},
                                 .key_heads = key_heads(config),
                                 .group = group,
                                 .head_dim = dim,
                                 .causal = true,
                                 .window = window_of(model, number),
                                 .rope_frequencies = rope_frequencies(model, dim),
                                 .rope_scale = rope_scale(model)},
                   .mlp = {.norm = norm("post_attention_layernorm"),
                           .up = {name + "mlp.gate_up_proj", deviation, model.mlp_bias, gate_up},
                           .down = {{name + "mlp.down_proj", deviation, model.mlp_bias}},
                           .width = model.intermediate_size}};
    if (family_.head_norms) spec.attention.head_norms = {norm("self_attn.q_norm"), norm("self_attn.k_norm")};
    spec.set_dropouts(config.seed, number, 0, model.attention_probs_dropout_prob, 0);
    if (!has_experts(model, number)) return spec;
    const bool is_mixtral = family_.mlp == Mlp::mixtral;
    spec.mixture = {
        .norm = spec.mlp.norm,
        .name = name + (is_mixtral ? "block_sparse_moe" : "mlp"),
        .tensors = is_mixtral ? std::array{"w1", "w3", "w2"} : std::array{"gate_proj", "up_proj", "down_proj"},
        .deviation = deviation,
        .experts = model.num_experts,
        .chosen = model.num_experts_per_tok,
        .width = model.moe_intermediate_size.value_or(model.intermediate_size),
        .normalises = model.norm_topk_prob,
        .balancing = balancing_factor(config)};
    return spec;
  }

  NormSpec final_norm(const Config& config) const override {
    return {"model.norm", config.model.layer_norm_eps, NormKind::rms};
  }
  bool ties_by_default() const override { return false; }
  bool is_buffer(const std::string& tensor) const override { return tensor.ends_with("rotary_emb.inv_freq"); }

  nlohmann::ordered_json config_json(const Config& config) const override {
    using Json = nlohmann::ordered_json;
    const ModelConfig& model = config.model;
    const auto or_null = [](const std::optional<Index>& value) { return value ? Json(*value) : Json(); };
    Json json{{"architectures", {family_.architecture + std::string("ForCausalLM")}},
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
              {"pad_token_id", or_null(model.pad_token_id)}};
    for (const std::string& field : own_fields()) json[field] = Json::parse(config.show("model." + field));
    add_rope(model, json);
    if (family_.window != Window::never) json["sliding_window"] = or_null(model.sliding_window);
    if (family_.window > Window::sized) json["use_sliding_window"] = model.sliding_window.has_value();
    for (Index layer = 0; family_.window == Window::by_layer && layer < model.num_hidden_layers; ++layer)
      json["layer_types"].push_back(window_of(model, layer) > 0 ? "sliding_attention" : "full_attention");
    if (family_.mlp == Mlp::mixtral) json["num_local_experts"] = model.num_experts;
    if (family_.mlp != Mlp::qwen_experts) return json;
    json.update({{"num_experts", model.num_experts},
                 {"moe_intermediate_size", model.moe_intermediate_size.value_or(model.intermediate_size)},
                 {"norm_topk_prob", model.norm_topk_prob},
                 {"mlp_only_layers", model.mlp_only_layers}});
    return json;
  }

 private:
  // The fields of config.json that only some families have, and that our keys name alike.
  std::vector<std::string> own_fields() const {
    std::vector<std::string> fields;
    if (family_.biases >= Biases::attention_by_key) fields.emplace_back("attention_bias");
    if (family_.biases == Biases::all_by_keys) fields.emplace_back("mlp_bias");
    if (family_.mlp != Mlp::dense) fields.insert(fields.end(), {"num_experts_per_tok", "router_aux_loss_coef"});
    if (family_.mlp == Mlp::qwen_experts) fields.emplace_back("moe_intermediate_size");
    return fields;
  }

  bool has_experts(const ModelConfig& model, Index layer) const {
    return family_.mlp != Mlp::dense && std::ranges::count(model.mlp_only_layers, layer) == 0;
  }

  void take_lists_of_layers(Config& config, nlohmann::json& json, const std::string& path, bool slides) const {
    const nlohmann::json types = json["layer_types"];
    for (const nlohmann::json& kind : types) {
      const bool fits = kind == "full_attention" ? !slides || family_.window == Window::by_layer
                                                 : slides && kind == "sliding_attention";
      if (!fits)
        throw InputError(
            fmt::format("{}: layer_types has {}, which this {} cannot have", path, printable(kind.dump()), type()));
    }
    if (slides && family_.window == Window::by_layer) {
      take_layers(config, "model.full_attention_layers", path, [&](Index layer) {
        return types.is_array() ? layer >= std::ssize(types) || types[layer] == "full_attention"
                                : json["max_window_layers"] > layer;
      });
    }
    if (family_.mlp != Mlp::qwen_experts) return;
    const nlohmann::json step = json.value("decoder_sparse_step", nlohmann::json(1));
    if (!step.is_number_integer() || step < 1)
      throw InputError(path + ": decoder_sparse_step must be a whole number above 0");
    const nlohmann::json listed = json["mlp_only_layers"];
    take_layers(config, "model.mlp_only_layers", path, [&](Index layer) {
      return (layer + 1) % step.get<Index>() != 0 || std::find(listed.begin(), listed.end(), layer) != listed.end();
    });
  }

  const Family& family_;
};

}  // namespace

std::vector<const Model*> decoder_models() {
  static const std::deque<Decoder> models(families().begin(), families().end());
  std::vector<const Model*> pointers(models.size());
  std::ranges::transform(models, pointers.begin(), [](const Decoder& model) { return &model; });
  return pointers;
}

}  // namespace vit
