// The Vision Transformer, as Hugging Face has it, and optionally with a convolutional stem.
#include <bit>

#include "lib/base/units.hpp"
#include "lib/config/run_files.hpp"
#include "lib/data/images/task.hpp"
#include "lib/engine/model.hpp"
#include "lib/models/common/activation.hpp"
#include "lib/models/vit/convolutions.hpp"
#include "lib/models/vit/hub_config.hpp"
#include "lib/models/vit/layers.hpp"
#include "lib/models/vit/pretrained.hpp"
#include "lib/models/vit/shape.hpp"

namespace vit {
namespace {

LayerSpec block(const Config& config, Index number) {
  const ModelConfig& model = config.model;
  const std::string name = fmt::format("vit.encoder.layer.{}.", number);
  const std::string attention = name + "attention.attention.";
  const Index head_dim = model.hidden_size / model.num_attention_heads;  // it rounds down, as in Hugging Face's ViT
  const double deviation = model.initializer_range;
  const HubLayout qkv{
      {{attention + "query", head_dim}, {attention + "key", head_dim}, {attention + "value", head_dim}}};
  BlockSpec spec{.stream = stream_of(model),
                 .attention = {.norm = {name + "layernorm_before", model.layer_norm_eps},
                               .qkv = {attention + "qkv", deviation, true, qkv},
                               .out = {name + "attention.output.dense", deviation},
                               .key_heads = model.num_attention_heads,
                               .head_dim = head_dim},
                 .mlp = {.norm = {name + "layernorm_after", model.layer_norm_eps},
                         .up = {name + "intermediate.dense", deviation},
                         .down = {name + "output.dense", deviation},
                         .width = model.intermediate_size,
                         .gelu = gelu_form(model)}};
  // Stochastic depth rises from zero in the first block to `drop_path_rate` in the last.
  const double depth = number == 0 ? 0 : static_cast<double>(number) / static_cast<double>(model.num_hidden_layers - 1);
  spec.set_dropouts(config.seed, number, model.hidden_dropout_prob, model.attention_probs_dropout_prob,
                    model.drop_path_rate * depth);
  if (number + 1 < model.num_hidden_layers) return block_layer(spec, number);

  spec.attention.qkv = {attention + "kv", deviation, true, {{qkv.parts[1], qkv.parts[2]}}};
  const DenseSpec query{attention + "query", deviation};
  return {[spec, query](Context& context) { return make_class_token_block(context, spec, query); }, number};
}

class Vit final : public Model {
 public:
  std::string type() const override { return "vit"; }
  const Task& task() const override { return image_classification(); }

  std::vector<std::string> shared_keys() const override {
    return {"model.image_size",
            "model.patch_size",
            "model.num_labels",
            "model.hidden_dropout_prob",
            "model.stem_channels",
            "model.drop_path_rate",
            "parallel.conv_strategy",
            "data.augment",
            "data.mean",
            "data.std",
            "data.resample",
            "data.max_train_images",
            "data.max_test_images"};
  }

  void complete(Config& config) const override {
    const ModelConfig& model = config.model;
    if (model.init_from && !config.origins.contains("data.mean") && !config.origins.contains("data.std")) {
      config.warnings.push_back(
          fmt::format("{} has no {}, so pixels run from 0 to 1; data.mean and data.std change that", *model.init_from,
                      kPreprocessorFile));
    }
    require_gelu(config);
    require_at_most(config, model.patch_size, "model.patch_size", model.image_size, "model.image_size");
    require_at_most(config, model.num_attention_heads, "model.num_attention_heads", model.hidden_size,
                    "model.hidden_size");
    if (std::ssize(model.stem_channels) > std::countr_zero(static_cast<std::uint64_t>(model.patch_size))) {
      throw InputError(fmt::format("{}, and each of those layers must be able to halve a patch, but {}",
                                   config.quote("model.stem_channels"), config.quote("model.patch_size")));
    }
  }

  StreamShape stream(const Config& config) const override { return stream_of(config.model); }

  std::vector<LayerSpec> layers(const Config& config) const override {
    std::vector<LayerSpec> layers{{[&config](Context& context) { return make_vit_embedding(context, config); }}};
    for (Index number = 0; number < config.model.num_hidden_layers; ++number) layers.push_back(block(config, number));
    layers.push_back({[&config](Context& context) { return make_vit_head(context, config); }});
    return layers;
  }

  bool has_convolutions(const Config& config) const override { return !config.model.stem_channels.empty(); }

  std::string size_note(const Config& config) const override {
    return ", " + counted(config.model.num_labels, "class", "classes") +
           (has_convolutions(config) ? ", stem " + config.show("model.stem_channels") : "");
  }

  std::string layout_note(const Config& config, const Mesh& mesh, Detail detail) const override {
    const bool matters = detail == Detail::full || has_convolutions(config) || config.parallel.conv_strategy != "auto";
    return matters && mesh.size(tensor_axes()) > 1 ? ", convolutions " + chosen_conv_strategy(config, mesh).name : "";
  }

  bool reads(const std::string& model_type) const override {
    return model_type == type() || model_type == kStemModelType;
  }

  void follow_folder(Config& config, const std::string& folder, const nlohmann::json& json) const override {
    follow_vit_folder(config, folder, json);
  }

  std::vector<std::string> load_weights(const Config& config, Use use, const StageParameters& stages,
                                        Parameters& parameters) const override {
    return load_pretrained_vit(config, use, stages, parameters);
  }

  HubFiles hub_files(const Config& config) const override {
    return {{kModelFile, vit_config_json(config)}, {kPreprocessorFile, preprocessor_json(config)}};
  }

  std::optional<std::string> export_note(const Config& config) const override {
    if (!has_convolutions(config)) return std::nullopt;
    return "a model with a stem has no Hugging Face equivalent; model.init_from, eval and predict load it";
  }
};

}  // namespace

const Model& vit_model() {  // NOLINT(misc-use-internal-linkage): the registry declares it
  static const Vit model;
  return model;
}

}  // namespace vit
