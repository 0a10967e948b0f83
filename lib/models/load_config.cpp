#include "lib/models/load_config.hpp"

#include <fmt/format.h>

#include <filesystem>

#include <fmt/ranges.h>
#include "lib/base/error.hpp"
#include "lib/base/text.hpp"
#include "lib/config/run_files.hpp"
#include "lib/config/values.hpp"
#include "lib/models/common/hub_json.hpp"
#include "lib/models/registry.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

constexpr Index kBatchSize = 32;  // enough rows for the matmuls, and little memory for a large model

bool has(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

// A run's exported model, or else the folder itself.
std::string model_in(const std::string& folder) {
  const fs::path exported = fs::path(folder) / kModelFolder;
  return has(exported / kModelFile) ? exported.string() : folder;
}

// Sets the keys that are still open from a model's folder, `model.type` first.
void follow_model_folder(Config& config, const std::string& folder) {
  const std::string path = fs::path(folder) / kModelFile;
  const nlohmann::json json = read_hub_json(path);
  const std::string type = text_of(json.value("model_type", nlohmann::json(config.model.type)));
  const auto model = std::ranges::find_if(all_models(), [&](const Model* one) { return one->reads(type); });
  if (model == all_models().end()) {
    std::vector<std::string> types;
    for (const Model* one : all_models()) types.push_back(one->type());
    throw InputError(
        fmt::format("{}: model_type must be one of {}, and is \"{}\"", path, fmt::join(types, ", "), printable(type)));
  }
  fill_in(config, {{"model.type", path, Setting::Form::scalar, {(*model)->type()}}});
  if (config.model.type != (*model)->type())
    throw InputError(fmt::format("{}, but the model in {} is a {}", config.quote("model.type"), folder, type));
  (*model)->follow_folder(config, folder, json);
}

std::vector<std::string> keys_of(const Model& model) {
  std::vector<std::string> names = model.shared_keys();
  for (const Key& key : model.new_keys()) names.push_back(key.name);
  return names;
}

// A run's config.yaml lists every key, so another family's key passes at its default.
void complete(Config& config) {
  const std::vector<std::string> own = keys_of(model_of(config));
  for (const Model* other : all_models()) {
    for (const std::string& key : keys_of(*other)) {
      if (std::ranges::count(own, key) > 0 || config.show(key) == Config{}.show(key)) continue;
      throw InputError(fmt::format("{}, which is a key of {}, but {}", config.quote(key), other->type(),
                                   config.quote("model.type")));
    }
  }
  model_of(config).complete(config);
}

bool has_model(const std::string& folder) { return has(fs::path(model_in(folder)) / kModelFile); }

fs::path choose_folder(Config& config) {
  const bool in_output = has_model(config.output.dir);
  if (!in_output && !config.model.init_from) {
    throw InputError(fmt::format(
        "{}, which holds no model; a run writes it at its end. Give a run's or a model's folder with --model FOLDER",
        config.quote("output.dir")));
  }
  if (in_output && config.model.init_from && config.origins.at("model.init_from").starts_with("--set")) {
    config.warnings.push_back(fmt::format(
        "{}, whose model is used in place of model.init_from; --model chooses another", config.quote("output.dir")));
  }
  if (!in_output && has(fs::path(config.output.dir) / kConfigFile))
    config.warnings.push_back(config.output.dir + " has not written its model yet, so model.init_from's is used");
  return in_output ? config.output.dir : config.model.init_from.value_or("");
}

// The run's preprocessing is for a model that was exported without it.
std::vector<Setting> data_settings(const fs::path& run, const Config& config) {
  std::vector<std::string> keys{"data.mean", "data.std", "data.sequence_length", "data.val_fraction"};
  if (!config.origins.contains("data.source") && !config.origins.contains("data.path"))
    keys.insert(keys.end(), {"data.source", "data.path", "data.max_test_images"});
  std::vector<Setting> settings = read_config_file(run / kConfigFile);
  std::erase_if(settings, [&](const Setting& setting) { return std::ranges::count(keys, setting.key) == 0; });
  return settings;
}

// A config that is borrowed for its layout may bring keys that fit the model's shapes, and yet change its answers.
void warn_of_overrides(Config& config, const std::string& model) {
  Config own;
  follow_model_folder(own, model);
  std::vector<std::string> keys{"model.num_attention_heads",
                                "model.hidden_act",
                                "model.layer_norm_eps",
                                "data.mean",
                                "data.std",
                                "data.resample"};
  for (const Key& key : model_of(config).new_keys()) keys.push_back(key.name);
  for (const std::string& key : keys) {
    if (own.origins.contains(key) && own.show(key) != config.show(key))
      config.warnings.push_back(fmt::format("{}, which is used although {}", config.quote(key), own.quote(key)));
  }
}

}  // namespace

Config load_config(const std::optional<std::string>& file, const std::vector<std::string>& overrides) {
  all_models();  // whose keys the config may use
  Config config = given_config(file, overrides);
  if (config.model.init_from) {
    config.model.init_from = model_in(*config.model.init_from);
    follow_model_folder(config, *config.model.init_from);
  }
  complete(config);
  check_schedule(config);
  warn_of_doubtful_keys(config);
  return config;
}

Config load_trained_config(const std::optional<std::string>& file, const std::vector<std::string>& overrides,
                           const std::optional<std::string>& folder) {
  all_models();
  Config config = given_config(file, overrides);
  const fs::path chosen = folder ? fs::path(values::expand_home(*folder)) : choose_folder(config);
  if (!has_model(chosen)) {
    throw InputError(fmt::format("{}: there is no model here, as {} or model/{}; a run writes it at its end",
                                 chosen.string(), kModelFile, kModelFile));
  }
  const std::string model = model_in(chosen);
  config.model.init_from = model;
  config.origins.erase("model.num_labels");
  follow_model_folder(config, model);
  if (model != chosen && has(chosen / kConfigFile)) fill_in(config, data_settings(chosen, config));
  complete(config);
  warn_of_overrides(config, model);

  if (!config.origins.contains("train.batch_size")) config.train.batch_size = kBatchSize;
  return config;
}

}  // namespace vit
