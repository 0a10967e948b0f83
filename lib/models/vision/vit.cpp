// The Vision Transformer, as Hugging Face has it, and optionally with a convolutional stem.
#include <bit>

#include "lib/models/common/activation.hpp"
#include "lib/models/vision/class_token_block.hpp"
#include "lib/models/vision/image_classifier.hpp"
#include "lib/models/vision/shape.hpp"

namespace vit {
namespace {

constexpr const char* kStemModelType = "vit_train_stem";  // so that transformers refuses such a model

class Vit final : public ImageClassifier {
 public:
  std::string type() const override { return "vit"; }

  std::vector<std::string> shared_keys() const override {
    std::vector<std::string> keys = ImageClassifier::shared_keys();
    keys.insert(keys.end(), {"model.stem_channels", "model.stem_init"});
    return keys;
  }

  void complete(Config& config) const override {
    ImageClassifier::complete(config);
    const ModelConfig& model = config.model;
    if (std::ssize(model.stem_channels) > std::countr_zero(static_cast<std::uint64_t>(model.patch_size))) {
      throw InputError(fmt::format("{}, and each of those layers must be able to halve a patch, but {}",
                                   config.quote("model.stem_channels"), config.quote("model.patch_size")));
    }
  }

  bool has_convolutions(const Config& config) const override { return !config.model.stem_channels.empty(); }

  std::string size_note(const Config& config) const override {
    return ImageClassifier::size_note(config) +
           (has_convolutions(config) ? ", stem " + config.show("model.stem_channels") : "");
  }

  bool reads(const std::string& model_type) const override {
    return model_type == type() || model_type == kStemModelType;
  }

  void read_config_of_folder(Config& config, const std::string& folder, const nlohmann::json& json) const override {
    HubSettings found(folder, json);
    found.require("model_type", json.contains("stem_channels") ? kStemModelType : "vit");
    found.take("intermediate_size", "intermediate_size", 3072);
    if (json.contains("stem_channels")) {
      Setting& stem = found.settings.emplace_back(Setting{"model.stem_channels", found.path(), Setting::Form::list});
      for (const nlohmann::json& channels : json["stem_channels"]) stem.items.push_back(text_of(channels));
    }
    fill_in_from(config, found, json, "ViT", false);
  }

  std::optional<std::string> export_note(const Config& config) const override {
    if (!has_convolutions(config)) return std::nullopt;
    return "a model with a stem has no Hugging Face equivalent; model.init_from, eval and predict load it";
  }

  // transformers 5 has these names in memory, and saves them if it is asked to.
  TensorNames tensor_names() const override {
    return {"vit.",
            {{".attention.query.", ".q_proj."},
             {".attention.key.", ".k_proj."},
             {".attention.value.", ".v_proj."},
             {".attention.output.dense.", ".attention.o_proj."},
             {".intermediate.dense.", ".mlp.fc1."},
             {".output.dense.", ".mlp.fc2."},
             {".encoder.layer.", ".layers."}}};
  }

 protected:
  LayerSpec block(const Config& config, Index number) const override {
    const ModelConfig& model = config.model;
    const std::string name = fmt::format("vit.encoder.layer.{}.", number);
    const double deviation = model.initializer_range;
    BlockSpec spec{.stream = stream_of(model),
                   .attention = attention(model, name, "layernorm_before"),
                   .mlp = {.norm = {name + "layernorm_after", model.layer_norm_eps},
                           .up = {name + "intermediate.dense", deviation},
                           .down = {{name + "output.dense", deviation}},
                           .width = model.intermediate_size,
                           .gelu = gelu_form(model)}};
    // Stochastic depth rises from zero in the first block to `drop_path_rate` in the last.
    const double depth =
        number == 0 ? 0 : static_cast<double>(number) / static_cast<double>(model.num_hidden_layers - 1);
    spec.set_dropouts(config.seed, number, model.hidden_dropout_prob, model.attention_probs_dropout_prob,
                      model.drop_path_rate * depth);
    if (number + 1 < model.num_hidden_layers) return block_layer(spec, number);

    std::vector<HubLayout::Part>& parts = spec.attention.qkv.hub.parts;
    const DenseSpec query{parts.front().tensor, deviation};
    parts.erase(parts.begin());
    spec.attention.qkv.name = name + "attention.attention.kv";
    return {[spec, query](Context& context) { return make_class_token_block(context, spec, query); }, number};
  }

  Pooling pooling() const override { return Pooling::class_token; }
  Index standard_patch_size() const override { return 16; }

  nlohmann::ordered_json config_json(const Config& config) const override {
    const ModelConfig& model = config.model;
    if (!has_convolutions(config))
      return {{"architectures", {"ViTForImageClassification"}},
              {"model_type", "vit"},
              {"intermediate_size", model.intermediate_size}};
    return {{"model_type", kStemModelType},
            {"note", "a ViT with a convolutional stem, which has no Hugging Face equivalent"},
            {"stem_channels", model.stem_channels},
            {"intermediate_size", model.intermediate_size}};
  }
};

}  // namespace

const Model& vit_model() {
  static const Vit model;
  return model;
}

}  // namespace vit
