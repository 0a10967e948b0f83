#include "lib/models/model_folder.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <filesystem>

#include "lib/base/text.hpp"
#include "lib/checkpoint/directory.hpp"
#include "lib/config/run_files.hpp"
#include "lib/models/common/hub_json.hpp"
#include "lib/models/registry.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

constexpr const char* kInPlaceOfTimm =
    "timm's own format is not read. Use the same model in transformers' format, such as google/vit-base-patch16-224 or "
    "facebook/dinov2-small";

bool has(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

// The first checkpoints had no config.json. They are all of ViTs, whose run has the labels' names in its confusion
// matrix.
void follow_bare_checkpoint(Config& config, const fs::path& checkpoint) {
  read_manifest(checkpoint);  // which checks the config
  std::vector<Setting> settings = read_config_file(checkpoint / kConfigFile);
  std::erase_if(settings, [](const Setting& setting) {
    if (setting.key == "model.init_from") return true;
    return !setting.key.starts_with("model.") && setting.key != "data.mean" && setting.key != "data.std" &&
           setting.key != "data.resample";
  });
  fill_in(config, settings);
  const fs::path confusion = fs::path(run_of(checkpoint).value_or(checkpoint)) / kConfusionFile;
  if (!has(confusion)) return;
  for (const nlohmann::json& name : read_hub_json(confusion).value("labels", nlohmann::json()))
    config.stored_label_names.push_back(text_of(name));
  if (!config.stored_label_names.empty() && config.stored_label_names[0] == "LABEL_0")
    config.stored_label_names.clear();
  if (std::ssize(config.stored_label_names) == config.model.num_labels) config.label_names = config.stored_label_names;
}

}  // namespace

std::optional<std::string> find_model(const std::string& folder) try {
  const fs::path exported = fs::path(folder) / kModelFolder;
  if (has(exported / kModelFile)) return exported.string();
  if (has(fs::path(folder) / kModelFile) || is_checkpoint(folder)) return folder;
  const CheckpointDirectory checkpoints(folder);
  const std::vector<Index> steps = checkpoints.steps();
  return steps.empty() ? std::nullopt : std::optional(checkpoints.path(steps.front()));
} catch (const fs::filesystem_error& error) {
  throw IoError(error.path1().string() + ": cannot read: " + error.code().message());
}

std::string require_model(const std::string& folder) {
  if (const std::optional<std::string> model = find_model(folder)) return *model;
  const fs::path path = folder;
  if (has(path)) {
    throw InputError(
        fmt::format("{}: there is no model here, as {}, model/{} or a checkpoint", folder, kModelFile, kModelFile));
  }
  const std::string problem = folder + ": there is no such folder";
  if (folder.starts_with("timm/") || (!path.has_parent_path() && folder.starts_with("vit_")))
    throw InputError(problem + ", and " + kInPlaceOfTimm);
  const bool is_hub_name =
      std::ranges::count(folder, '/') == 1 && path.is_relative() && path.has_filename() && !has(path.parent_path()) &&
      lower_case(folder).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_./") == std::string::npos;
  if (!is_hub_name) throw InputError(problem);
  throw InputError(
      fmt::format("{0}. If that is a model on the Hugging Face Hub, fetch it with `hf download {1} --local-dir {2}`, "
                  "and give {2} here. `pip install huggingface_hub` installs that command",
                  problem, folder, path.filename().string()));
}

std::optional<std::string> run_of(const std::string& model) {
  std::error_code ignored;
  const fs::path above = fs::canonical(model, ignored).parent_path();
  const fs::path run = is_checkpoint(model) ? above.parent_path() : above;
  return has(run / kConfigFile) && has(run / kMetricsFile) ? std::optional(run.string()) : std::nullopt;
}

void follow_model_folder(Config& config, const std::string& folder) {
  const std::string path = fs::path(folder) / kModelFile;
  if (!has(path) && is_checkpoint(folder)) return follow_bare_checkpoint(config, folder);
  const nlohmann::json json = read_hub_json(path);
  if (json.contains("architecture") && (json.contains("pretrained_cfg") || json.contains("num_features")))
    throw InputError(path + ": " + kInPlaceOfTimm);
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

}  // namespace vit
