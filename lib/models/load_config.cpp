#include "lib/models/load_config.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "lib/base/error.hpp"
#include "lib/base/file.hpp"
#include "lib/config/run_files.hpp"
#include "lib/config/values.hpp"
#include "lib/models/model_folder.hpp"
#include "lib/models/registry.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

constexpr Index kBatchSize = 32;  // enough rows for the matmuls, and little memory for a large model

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

fs::path choose_folder(Config& config) {
  const bool in_output = find_model(config.output.dir).has_value();
  if (!in_output && !config.model.init_from) {
    throw InputError(
        fmt::format("{}, which holds no model or checkpoint. Give a run's or a model's folder with --model FOLDER",
                    config.quote("output.dir")));
  }
  if (in_output && config.model.init_from && config.origins.at("model.init_from").starts_with("--set")) {
    config.warnings.push_back(fmt::format(
        "{}, whose model is used in place of model.init_from; --model chooses another", config.quote("output.dir")));
  }
  if (!in_output && stamp_of(fs::path(config.output.dir) / kConfigFile))
    config.warnings.push_back(config.output.dir + " has not written its model yet, so model.init_from's is used");
  return in_output ? config.output.dir : config.model.init_from.value_or("");
}

std::string value_in(const std::vector<Setting>& settings, const char* key) {
  const auto found = std::ranges::find(settings, key, &Setting::key);
  return found != settings.end() && found->items.size() == 1 ? found->items[0] : "";
}

// A relative `data.path` starts from where the run was launched, which its `output.dir` gives away.
fs::path data_of_run(const fs::path& run, const std::vector<Setting>& settings) {
  const fs::path path = value_in(settings, "data.path");
  const fs::path output = (fs::path(value_in(settings, "output.dir")) / "").lexically_normal().parent_path();
  std::error_code ignored;
  fs::path start = fs::canonical(run, ignored);
  for (auto levels = std::distance(output.begin(), output.end()); levels > 0; --levels) start = start.parent_path();
  const bool is_elsewhere =
      output.is_relative() && fs::equivalent(start / output, run, ignored) && !fs::equivalent(start, ".", ignored);
  return is_elsewhere && fs::exists(start / path, ignored) ? start / path : path;
}

// The run's preprocessing is for a model that was exported without it. Its data is used unless other data is given, and
// is then split as the run has split it.
void follow_run(Config& config, const fs::path& run, bool gives_defaults, RunData use) {
  std::vector<Setting> all = read_config_file(run / kConfigFile);
  const fs::path data = data_of_run(run, all);
  std::erase_if(all, [](const Setting& setting) { return setting.key == "data.path"; });
  if (!data.empty()) all.push_back({"data.path", run / kConfigFile, Setting::Form::scalar, {data}});
  if (value_in(all, "data.folder_version").empty())
    all.push_back({"data.folder_version", run / kConfigFile, Setting::Form::scalar, {"1"}});
  const auto take = [&](std::initializer_list<std::string_view> keys) {
    std::vector<Setting> settings = all;
    std::erase_if(settings, [&](const Setting& setting) { return std::ranges::count(keys, setting.key) == 0; });
    fill_in(config, settings);
  };
  if (gives_defaults) take({"data.mean", "data.std", "data.sequence_length", "data.val_fraction"});
  if (use == RunData::unused) return;
  if (gives_defaults && !config.origins.contains("data.source") && !config.origins.contains("data.path"))
    take({"data.source", "data.path", "data.max_test_images"});
  std::error_code ignored;
  config.trained_on_data = fs::equivalent(data, config.data.path, ignored);
  if (config.trained_on_data)
    take({"data.val_fraction", "data.eval_split", "data.skip_broken_images", "data.skipped_images",
          "data.folder_version", "data.jpeg_draft"});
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
                                "data.resample",
                                "data.crop_pct",
                                "data.crop_mode"};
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
    config.model.init_from = require_model(*config.model.init_from);
    follow_model_folder(config, *config.model.init_from);
  }
  complete(config);
  complete_training(config);
  warn_of_doubtful_keys(config);
  return config;
}

Config load_trained_config(const std::optional<std::string>& file, const std::vector<std::string>& overrides,
                           const std::optional<std::string>& folder, RunData use) {
  all_models();
  Config config = given_config(file, overrides);
  const fs::path chosen = folder ? fs::path(values::expand_home(*folder)) : choose_folder(config);
  const std::string model = require_model(chosen);
  config.model.init_from = model;
  config.origins.erase("model.num_labels");
  follow_model_folder(config, model);
  const bool is_run = model != chosen && stamp_of(chosen / kConfigFile);
  if (const std::optional<std::string> run = is_run ? chosen.string() : run_of(model))
    follow_run(config, *run, is_run || fs::canonical(model).filename() != kModelFolder, use);
  complete(config);
  warn_of_overrides(config, model);

  if (!config.origins.contains("train.batch_size")) config.train.batch_size = kBatchSize;
  return config;
}

}  // namespace vit
