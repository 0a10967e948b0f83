// DINOv2: a ViT with LayerScale, whose classifier also sees the mean of the patches.
#include "lib/models/common/activation.hpp"
#include "lib/models/vision/image_classifier.hpp"
#include "lib/models/vision/shape.hpp"

namespace vit {
namespace {

class Dinov2 final : public ImageClassifier {
 public:
  std::string type() const override { return "dinov2"; }

  std::vector<std::string> shared_keys() const override {
    std::vector<std::string> keys = ImageClassifier::shared_keys();
    keys.emplace_back("model.layerscale_value");
    return keys;
  }

  void complete(Config& config) const override {
    fill_in(config, {{"model.layer_norm_eps", "the default of dinov2", Setting::Form::scalar, {"1e-6"}}});
    ImageClassifier::complete(config);
    if (config.model.intermediate_size % config.model.hidden_size == 0) return;
    throw InputError(fmt::format("{}, which must be a multiple of a DINOv2's width, but {}",
                                 config.quote("model.intermediate_size"), config.quote("model.hidden_size")));
  }

  std::string size_note(const Config& config) const override { return ", dinov2" + ImageClassifier::size_note(config); }

  void read_config_of_folder(Config& config, const std::string& folder, const nlohmann::json& json) const override {
    HubSettings found(folder, json);
    found.require("use_swiglu_ffn", false);
    found.take("layerscale_value", "layerscale_value");
    found.take("drop_path_rate", "drop_path_rate");
    fill_in_from(config, found, json, "Bit", true);
    const nlohmann::json ratio = json.value("mlp_ratio", nlohmann::json(4));
    if (!ratio.is_number()) throw InputError(found.path() + ": mlp_ratio must be a number");
    found.set("intermediate_size", ratio.get<double>() * static_cast<double>(config.model.hidden_size));
    fill_in(config, {found.settings.back()});
  }

 protected:
  // As in transformers, the MLP has no dropout, and stochastic depth is the same in every block.
  LayerSpec block(const Config& config, Index number) const override {
    const ModelConfig& model = config.model;
    const std::string name = fmt::format("dinov2.encoder.layer.{}.", number);
    BlockSpec spec{.stream = stream_of(model),
                   .attention = attention(model, name, "norm1"),
                   .mlp = {.norm = {name + "norm2", model.layer_norm_eps},
                           .up = {name + "mlp.fc1", model.initializer_range},
                           .down = {{name + "mlp.fc2", model.initializer_range}},
                           .width = model.intermediate_size,
                           .gelu = gelu_form(model)}};
    const double scale = model.layerscale_value;
    spec.attention.out.scale = {name + "layer_scale1.lambda1", scale};
    spec.mlp.down.scale = {name + "layer_scale2.lambda1", scale};
    spec.set_dropouts(config.seed, number, model.hidden_dropout_prob, model.attention_probs_dropout_prob,
                      model.drop_path_rate);
    spec.mlp.down.dropout.probability = 0;
    return block_layer(spec, number);
  }

  Pooling pooling() const override { return Pooling::class_token_and_mean; }
  Index standard_patch_size() const override { return 14; }

  nlohmann::ordered_json config_json(const Config& config) const override {
    const ModelConfig& model = config.model;
    return {{"architectures", {"Dinov2ForImageClassification"}},
            {"model_type", "dinov2"},
            {"mlp_ratio", model.intermediate_size / model.hidden_size},
            {"layerscale_value", model.layerscale_value},
            {"drop_path_rate", model.drop_path_rate},
            {"use_mask_token", false}};
  }
};

}  // namespace

const Model& dinov2_model() {
  static const Dinov2 model;
  return model;
}

}  // namespace vit
