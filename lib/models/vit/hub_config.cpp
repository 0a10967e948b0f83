#include "lib/models/vit/hub_config.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <map>

#include "lib/base/error.hpp"
#include "lib/config/run_files.hpp"
#include "lib/data/images/dataset.hpp"
#include "lib/models/common/hub_json.hpp"

namespace vit {
namespace {

using Json = nlohmann::json;

HubSettings model_settings(const std::string& folder, const Json& json) {
  HubSettings found(folder, json);
  found.require("model_type", json.contains("stem_channels") ? kStemModelType : "vit");
  found.require("num_channels", 3);
  found.require("qkv_bias", true);
  for (const char* key : {"image_size", "patch_size", "hidden_size", "num_hidden_layers", "num_attention_heads",
                          "intermediate_size", "num_labels", "hidden_act", "layer_norm_eps", "initializer_range",
                          "hidden_dropout_prob", "attention_probs_dropout_prob"}) {
    if (json.contains(key)) found.set(key, json[key]);
  }
  if (json.contains("stem_channels")) {
    Setting& stem = found.settings.emplace_back(Setting{"model.stem_channels", found.path(), Setting::Form::list});
    for (const Json& channels : json["stem_channels"]) stem.items.push_back(text_of(channels));
  }
  if (json.contains("id2label")) {
    if (!json["id2label"].is_structured())
      throw InputError(found.path() + ": id2label must map each label to its name");
    found.set("num_labels", json["id2label"].size());
  } else if (!json.contains("num_labels")) {
    found.set("num_labels", 2);  // transformers leaves out its default
  }
  return found;
}

// What the file leaves out is as in ViTImageProcessor, where a pixel is (byte x rescale_factor - mean) / std.
void add_preprocessing(const std::string& path, std::vector<Setting>& settings, std::vector<std::string>& warnings) {
  const Json json = read_hub_json(path);
  const auto get = [&](const char* key, const Json& fallback) {
    return json.contains(key) && !json[key].is_null() ? json[key] : fallback;
  };
  const Json factor = get("do_rescale", true) == false ? Json(1) : get("rescale_factor", 1.0 / 255);
  if (!factor.is_number() || factor <= 0) throw InputError(path + ": rescale_factor must be a number above 0");
  const double scale = 255 * factor.get<double>();

  const auto add_channels = [&](const char* key, const char* name, double when_off) {
    Json values = get("do_normalize", true) == false ? Json(when_off) : get(name, 0.5);
    if (values.is_number()) values = Json::array({values, values, values});
    Setting setting{key, path, Setting::Form::list};
    for (const Json& value : values) {
      if (values.size() != 3 || !value.is_number())
        throw InputError(fmt::format("{}: {} must be a number, or a list of three", path, name));
      setting.items.push_back(fmt::format("{}", value.get<double>() / scale));
    }
    settings.push_back(setting);
  };
  add_channels("data.mean", "image_mean", 0);
  add_channels("data.std", "image_std", 1);

  const Json number = get("resample", 2);  // Pillow's
  const std::string filter = number == 2 ? "bilinear" : number == 3 ? "bicubic" : text_of(number);
  settings.push_back({"data.resample", path, Setting::Form::scalar, {filter}});
  if (get("do_center_crop", false) == true)
    warnings.push_back(path + ": do_center_crop is not followed; the whole image is resized to the model's size");
}

}  // namespace

std::vector<std::string> label_names_in(const Json& json) {
  const Json id2label = json.value("id2label", Json::array());
  std::vector<std::string> names;
  bool named = false;
  for (std::size_t label = 0; label < id2label.size(); ++label) {
    const Json name =
        id2label.is_array() ? id2label[label] : id2label.value(std::to_string(label), Json(unnamed_label(label)));
    named |= names.emplace_back(text_of(name)) != unnamed_label(label);
  }
  return named ? names : std::vector<std::string>{};
}

void follow_vit_folder(Config& config, const std::string& folder, const Json& json) {
  HubSettings found = model_settings(folder, json);
  // A link that leads nowhere is an error, since the default pixels would give wrong results in silence.
  const std::string preprocessor = std::filesystem::path(folder) / kPreprocessorFile;
  if (std::filesystem::exists(std::filesystem::symlink_status(preprocessor)))
    add_preprocessing(preprocessor, found.settings, config.warnings);
  fill_in(config, found.settings);
  const std::vector<std::string> names = label_names_in(json);
  if (std::ssize(names) == config.model.num_labels) config.label_names = names;
}

std::string vit_config_json(const Config& config) {
  const ModelConfig& model = config.model;
  nlohmann::ordered_json json{{"architectures", {"ViTForImageClassification"}},
                              {"model_type", "vit"},
                              {"image_size", model.image_size},
                              {"patch_size", model.patch_size},
                              {"num_channels", 3},
                              {"hidden_size", model.hidden_size},
                              {"num_hidden_layers", model.num_hidden_layers},
                              {"num_attention_heads", model.num_attention_heads},
                              {"intermediate_size", model.intermediate_size},
                              {"qkv_bias", true},
                              {"hidden_act", config.show("model.hidden_act")},
                              {"layer_norm_eps", model.layer_norm_eps},
                              {"initializer_range", model.initializer_range},
                              {"hidden_dropout_prob", model.hidden_dropout_prob},
                              {"attention_probs_dropout_prob", model.attention_probs_dropout_prob}};
  if (!model.stem_channels.empty()) {
    json.erase("architectures");
    json["model_type"] = kStemModelType;
    json["note"] = "a ViT with a convolutional stem, which has no Hugging Face equivalent";
    json["stem_channels"] = model.stem_channels;
  }
  std::map<std::string, std::string> id2label;
  std::map<std::string, Index> label2id;
  const std::vector<std::string> names = all_label_names(config);
  for (Index label = 0; label < model.num_labels; ++label) {
    id2label[std::to_string(label)] = names[label];
    label2id[names[label]] = label;
  }
  json["id2label"] = nlohmann::json(id2label);
  json["label2id"] = nlohmann::json(label2id);
  return hub_json_text(json);
}

std::string preprocessor_json(const Config& config) {
  const nlohmann::ordered_json json{
      {"image_processor_type", "ViTImageProcessor"},
      {"do_resize", true},
      {"size", {{"height", config.model.image_size}, {"width", config.model.image_size}}},
      {"resample", config.data.resample == Resample::bilinear ? 2 : 3},  // Pillow's numbers
      {"do_rescale", true},
      {"rescale_factor", 1.0 / 255},
      {"do_normalize", true},
      {"image_mean", config.data.mean},
      {"image_std", config.data.std}};
  return hub_json_text(json);
}

}  // namespace vit
