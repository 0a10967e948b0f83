#include "lib/models/model_folder.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <filesystem>

#include "lib/base/text.hpp"
#include "lib/checkpoint/directory.hpp"
#include "lib/config/run_files.hpp"
#include "lib/data/images/dataset.hpp"
#include "lib/models/common/hub_json.hpp"
#include "lib/models/peft_folder.hpp"
#include "lib/models/registry.hpp"
#include "lib/models/stored_run.hpp"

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

}  // namespace

std::optional<std::string> find_model(const std::string& folder) try {
  const fs::path exported = fs::path(folder) / kModelFolder;
  const CheckpointDirectory checkpoints(folder);
  const std::vector<Index> steps = checkpoints.steps();
  if (has(exported / kModelFile)) {
    if (steps.empty()) return exported.string();
    const auto [step, is_rounded] = inspect_export(exported);
    return step > steps.front() || (step == steps.front() && !is_rounded) ? exported.string()
                                                                          : checkpoints.path(steps.front());
  }
  if (has(fs::path(folder) / kModelFile) || is_checkpoint(folder)) return folder;
  return steps.empty() ? std::nullopt : std::optional(checkpoints.path(steps.front()));
} catch (const fs::filesystem_error& error) {
  throw IoError(error.path1().string() + ": cannot read: " + error.code().message());
}

std::string require_model(const std::string& folder) {
  if (const std::optional<std::string> model = find_model(folder)) return *model;
  const fs::path path = folder;
  if (is_adapter_folder(folder))
    throw InputError(folder +
                     ": this is a LoRA adapter. Give it as lora.init_from, or merge it with `vit_train export`");
  if (has(path)) {
    throw InputError(
        fmt::format("{}: there is no model here, as {}, model/{} or a checkpoint", folder, kModelFile, kModelFile));
  }
  const std::string problem = folder + ": there is no such folder";
  if (folder.starts_with("timm/") || (!path.has_parent_path() && folder.starts_with("vit_")))
    throw InputError(problem + ", and " + kInPlaceOfTimm);
  const bool is_hub_name =
      std::ranges::count(folder, '/') == 1 && path.is_relative() && path.has_filename() && !has(path.parent_path()) &&
      path.parent_path() != "models" && path.parent_path() != "runs" &&
      lower_case(folder).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_./") == std::string::npos;
  if (!is_hub_name) throw InputError(problem);
  throw InputError(
      fmt::format("{0}. If that is a model on the Hugging Face Hub, fetch it with `hf download {1} --local-dir {2}`, "
                  "and give {2} here. `pip install huggingface_hub` installs that command",
                  problem, folder, path.filename().string()));
}

std::optional<std::string> run_of(const std::string& model) {
  std::error_code ignored;
  const fs::path whole = fs::canonical(model, ignored);
  const fs::path run = is_checkpoint(model) ? whole.parent_path().parent_path() : whole.parent_path();
  const std::array exports{kModelFolder, kBestFolder, kAdapterFolder, kBestAdapterFolder};
  const bool is_its_own = is_checkpoint(model) || std::ranges::count(exports, whole.filename().string()) > 0;
  const bool is_run = has(run / kConfigFile) && (has(run / kRecordFile) || has(run / kMetricsFile));
  return is_its_own && is_run ? std::optional(run.string()) : std::nullopt;
}

bool names_the_place(const std::string& given, const std::string& stored) {
  const auto whole = [](const fs::path& path) { return fs::weakly_canonical(fs::absolute(path) / "x").parent_path(); };
  const fs::path model = whole(stored);
  const bool was_checkpoint = model.parent_path() == CheckpointDirectory(model.parent_path().parent_path()).folder();
  const fs::path run = was_checkpoint ? model.parent_path().parent_path() : model.parent_path();
  return whole(given) == model || (whole(given) == run && (was_checkpoint || model.filename() == kModelFolder));
}

void read_config_of_model(Config& config, const std::string& folder) {
  const std::string path = fs::path(folder) / kModelFile;
  if (!has(path) && is_checkpoint(folder))
    return fill_in(config, settings_of(read_record(folder).config, describes_the_model));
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
  (*model)->read_config_of_folder(config, folder, json);
}

std::vector<std::string> label_names_in(const nlohmann::json& json) {
  const nlohmann::json id2label = json.value("id2label", nlohmann::json::array());
  std::vector<std::string> names;
  bool named = false;
  for (std::size_t label = 0; id2label.is_structured() && label < id2label.size(); ++label) {
    const nlohmann::json name = id2label.is_array()
                                    ? id2label[label]
                                    : id2label.value(std::to_string(label), nlohmann::json(unnamed_label(label)));
    named |= names.emplace_back(text_of(name)) != unnamed_label(label);
  }
  return named ? names : std::vector<std::string>{};
}

StoredModel stored_model(const Config& config, const std::optional<std::string>& base) {
  if (!config.model.init_from) return {};
  const std::string& folder = *config.model.init_from;
  const std::optional<RunRecord> record = is_checkpoint(folder) ? std::optional(read_record(folder)) : std::nullopt;
  StoredModel model{folder, record ? record->classes : label_names_in(read_hub_json(folder + "/" + kModelFile))};
  if (record && record->config.lora.r) {
    if (config.lora.r)
      throw InputError(folder +
                       ": the checkpoint of a LoRA run cannot be the base of another adapter. Merge it first, with "
                       "`vit_train export`");
    const LoraConfig& lora = record->config.lora;
    model.adapter = {folder, require_base(base ? base : record->config.model.init_from, *record), *lora.r,
                     lora.scale()};
  }
  if (const LoraConfig& lora = config.lora; lora.init_from) {
    model.adapter = {*lora.init_from, folder, lora.r.value_or(1), lora.scale(), false};
    const std::optional<RunRecord> own = read_record_of_adapter(*lora.init_from);
    if (own) require_base(folder, *own);
    if (open_adapter(*lora.init_from, {})->size("classifier.weight"))
      model.classes = own ? own->classes : std::vector<std::string>{};
  }
  return model;
}

}  // namespace vit
