#include "lib/models/vision/image_classifier.hpp"

#include <filesystem>
#include <map>

#include "lib/base/units.hpp"
#include "lib/config/run_files.hpp"
#include "lib/data/images/task.hpp"
#include "lib/models/common/activation.hpp"
#include "lib/models/vision/convolutions.hpp"
#include "lib/models/vision/pretrained.hpp"
#include "lib/models/vision/processor.hpp"
#include "lib/models/vision/shape.hpp"

namespace vit {
namespace {

using Json = nlohmann::json;

// The standard sizes of Dosovitskiy et al. and of DeiT, whose MLP is four times as wide as the stream.
std::vector<Setting> preset_settings(const std::string& preset, Index patch_size) {
  static const std::map<std::string, std::array<Index, 3>> sizes{{"tiny", {192, 12, 3}},
                                                                 {"small", {384, 12, 6}},
                                                                 {"base", {768, 12, 12}},
                                                                 {"large", {1024, 24, 16}},
                                                                 {"huge", {1280, 32, 16}}};
  const auto [width, layers, heads] = sizes.at(preset);
  const std::map<std::string, Index> values{{"hidden_size", width},
                                            {"num_hidden_layers", layers},
                                            {"num_attention_heads", heads},
                                            {"intermediate_size", 4 * width},
                                            {"image_size", 224},
                                            {"patch_size", preset == "huge" ? 14 : patch_size}};
  std::vector<Setting> settings;
  settings.reserve(values.size());
  for (const auto& [key, value] : values)
    settings.push_back({"model." + key, "the preset " + preset, Setting::Form::scalar, {std::to_string(value)}});
  return settings;
}

// A size may be a pair, of which only squares are computed here.
void take_side(HubSettings& found, const Json& json, const char* key, Index fallback) {
  const Json value = json.value(key, Json());
  if (!value.is_array()) return found.take(key, key, fallback);
  if (value.size() != 2 || value[0] != value[1])
    throw InputError(fmt::format("{}: {} must be a square", found.path(), key));
  found.set(key, value[0]);
}

}  // namespace

const Task& ImageClassifier::task() const { return image_classification(); }

std::vector<std::string> ImageClassifier::shared_keys() const {
  return {"model.preset",
          "model.image_size",
          "model.patch_size",
          "model.num_labels",
          "model.hidden_dropout_prob",
          "model.drop_path_rate",
          "parallel.conv_strategy",
          "data.augment",
          "data.mean",
          "data.std",
          "data.resample",
          "data.max_train_images",
          "data.max_test_images",
          "data.val_fraction",
          "data.label_column",
          "data.label_tables",
          "data.crop_padding",
          "data.crop_pct",
          "data.crop_mode",
          "data.jpeg_draft",
          "data.skip_broken_images",
          "train.class_weights",
          "optimizer.muon_convolutions"};
}

void ImageClassifier::complete(Config& config) const {
  const ModelConfig& model = config.model;
  if (model.preset) fill_in(config, preset_settings(*model.preset, standard_patch_size()));
  require_gelu(config);
  require_at_most(config, model.patch_size, "model.patch_size", model.image_size, "model.image_size");
  require_at_most(config, model.num_attention_heads, "model.num_attention_heads", model.hidden_size,
                  "model.hidden_size");
}

StreamShape ImageClassifier::stream(const Config& config) const { return stream_of(config.model); }

std::vector<LayerSpec> ImageClassifier::layers(const Config& config) const {
  std::vector<LayerSpec> layers{{[&config](Context& context) { return make_image_embedding(context, config); }}};
  for (Index number = 0; number < config.model.num_hidden_layers; ++number) layers.push_back(block(config, number));
  layers.push_back({[&config, this](Context& context) { return make_image_head(context, config, pooling()); }});
  return layers;
}

AttentionSpec ImageClassifier::attention(const ModelConfig& model, const std::string& name, const std::string& norm) {
  const std::string inner = name + "attention.attention.";
  const Index head_dim = model.hidden_size / model.num_attention_heads;  // it rounds down, as in Hugging Face's ViT
  const HubLayout qkv{{{inner + "query", head_dim}, {inner + "key", head_dim}, {inner + "value", head_dim}}};
  return {.norm = {name + norm, model.layer_norm_eps},
          .qkv = {inner + "qkv", model.initializer_range, true, qkv},
          .out = {{name + "attention.output.dense", model.initializer_range}},
          .key_heads = model.num_attention_heads,
          .head_dim = head_dim};
}

std::string ImageClassifier::size_note(const Config& config) const {
  return ", " + counted(config.model.num_labels, "class", "classes");
}

std::string ImageClassifier::layout_note(const Config& config, const Mesh& mesh, Detail detail) const {
  const bool matters = detail == Detail::full || has_convolutions(config) || config.parallel.conv_strategy != "auto";
  return matters && mesh.size(tensor_axes()) > 1 ? ", convolutions " + chosen_conv_strategy(config, mesh).name : "";
}

// What the file leaves out is as in transformers.
void ImageClassifier::fill_in_from(Config& config, HubSettings& found, const Json& json,
                                   const std::string& processor_type, bool interpolates) const {
  found.require("num_channels", 3);
  found.require("qkv_bias", true);
  take_side(found, json, "image_size", 224);
  take_side(found, json, "patch_size", standard_patch_size());
  found.take("hidden_size", "hidden_size", 768);
  for (const char* key : {"num_hidden_layers", "num_attention_heads"}) found.take(key, key, 12);
  for (const char* key :
       {"hidden_act", "layer_norm_eps", "initializer_range", "hidden_dropout_prob", "attention_probs_dropout_prob"})
    found.take(key, key);
  found.take("num_labels", "num_labels", 2);
  if (json.contains("id2label")) {
    if (!json["id2label"].is_structured())
      throw InputError(found.path() + ": id2label must map each label to its name");
    found.set("num_labels", json["id2label"].size());
  }

  // A link that leads nowhere is an error, since the default pixels would give wrong results in silence.
  const std::string path = std::filesystem::path(found.path()).replace_filename(kPreprocessorFile);
  if (std::filesystem::exists(std::filesystem::symlink_status(path))) {
    const Processor processor = read_processor(path, processor_type, config.origins.contains("data.crop_pct"));
    fill_in(config, processor.settings);
    if (interpolates && !processor.image_size.key.empty()) fill_in(config, {processor.image_size});
  }
  fill_in(config, found.settings);
}

FirstWeights ImageClassifier::open_first_weights(const Config& config, const StoredModel& from, const Listing& listing,
                                                 Phase phase, const StageParameters& stages) const {
  if (!config.origins.contains("data.mean") || !config.origins.contains("data.std")) {
    throw InputError(fmt::format(
        "{} has no {}, which says what pixels the model expects. Add that file, or give data.mean and data.std",
        from.folder, kPreprocessorFile));
  }
  return open_image_model(config, from, listing.classes, tensor_names(), phase, stages);
}

HubFiles ImageClassifier::hub_files(const Config& config, const StoredModel& /*from*/, const Listing& listing) const {
  const ModelConfig& model = config.model;
  nlohmann::ordered_json json = config_json(config);
  json.update({{"image_size", model.image_size},
               {"patch_size", model.patch_size},
               {"num_channels", 3},
               {"hidden_size", model.hidden_size},
               {"num_hidden_layers", model.num_hidden_layers},
               {"num_attention_heads", model.num_attention_heads},
               {"qkv_bias", true},
               {"hidden_act", config.show("model.hidden_act")},
               {"layer_norm_eps", model.layer_norm_eps},
               {"initializer_range", model.initializer_range},
               {"hidden_dropout_prob", model.hidden_dropout_prob},
               {"attention_probs_dropout_prob", model.attention_probs_dropout_prob}});
  std::map<std::string, std::string> id2label;
  std::map<std::string, Index> label2id;
  const std::vector<std::string> names = all_label_names(listing.classes, config);
  for (Index label = 0; label < model.num_labels; ++label) {
    id2label[std::to_string(label)] = names[label];
    label2id[names[label]] = label;
  }
  json["id2label"] = Json(id2label);
  json["label2id"] = Json(label2id);
  return {{kModelFile, hub_json_text(json)}, {kPreprocessorFile, processor_json(config)}};
}

}  // namespace vit
