#include "lib/models/peft_folder.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "lib/base/error.hpp"
#include "lib/base/file.hpp"
#include "lib/base/text.hpp"
#include "lib/checkpoint/safetensors.hpp"
#include "lib/checkpoint/stored_weights.hpp"
#include "lib/config/run_files.hpp"
#include "lib/models/common/hub_json.hpp"
#include "lib/models/stored_run.hpp"

namespace vit {
namespace {

void refuse_variants(nlohmann::json& json, const std::string& path) {
  const auto refuse = [&](const char* field) {
    throw InputError(
        fmt::format("{}: {} is {}, and only plain LoRA is supported", path, field, printable(json[field].dump())));
  };
  if (json["peft_type"] != "LORA") refuse("peft_type");
  if (!json["bias"].is_null() && json["bias"] != "none") refuse("bias");
  for (const char* field :
       {"use_dora", "lora_bias", "rank_pattern", "alpha_pattern", "target_parameters", "trainable_token_indices",
        "layer_replication", "alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config", "loftq_config"}) {
    if (!json[field].empty() && json[field] != false) refuse(field);
  }
  // Other ways to start change the base too.
  const nlohmann::json start = json["init_lora_weights"];
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal") refuse("init_lora_weights");
}

}  // namespace

bool is_adapter_folder(const std::string& folder) {
  return stamp_of(folder + "/" + kAdapterFile) && !stamp_of(folder + "/" + kModelFile);
}

std::string base_of_adapter(const std::string& folder) {
  std::string base = text_of(read_hub_json(folder + "/" + kAdapterFile)["base_model_name_or_path"]);
  if (stamp_of(base + "/" + kModelFile)) return base;
  throw InputError(fmt::format(
      "{}: the base model of this adapter is {}, which is no model's folder here. Give that folder as model.init_from",
      folder, printable(base)));
}

std::optional<RunRecord> read_record_of_adapter(const std::string& folder) {
  const std::string path = folder + "/" + kAdapterRecordFile;
  if (!stamp_of(path)) return std::nullopt;
  nlohmann::json json = read_hub_json(path);
  Config config = with_settings({}, read_settings(text_of(json["config"]), path));
  config.model.init_from = text_of(read_hub_json(folder + "/" + kAdapterFile)["base_model_name_or_path"]);
  return RunRecord::from_json(config, json.dump(), path);
}

// The tensors say which modules it has, whichever of PEFT's keys chose them.
void read_config_of_adapter(Config& config, const std::string& folder) {
  const std::string path = folder + "/" + kAdapterFile;
  if (!stamp_of(path) && stamp_of(folder + "/" + kConfigFile))
    throw InputError(
        folder +
        ": this is a run or a checkpoint, and lora.init_from needs an adapter's folder, such as a run's adapter/");
  nlohmann::json json = read_hub_json(path);
  refuse_variants(json, path);
  std::vector<Setting> settings;
  const auto set = [&](const char* key, const nlohmann::json& value) {
    settings.push_back({key, path, Setting::Form::scalar, {text_of(value)}});
  };
  set("lora.r", json.value("r", nlohmann::json(8)));
  set("lora.alpha", json.value("lora_alpha", nlohmann::json(8)));
  set("lora.dropout", json.value("lora_dropout", nlohmann::json(0)));
  set("lora.use_rslora", json.value("use_rslora", nlohmann::json(false)));

  const Config stored = with_settings({}, settings);
  for (const char* key : {"lora.r", "lora.alpha", "lora.use_rslora"}) {
    if (config.given.contains(key) && config.show(key) != stored.show(key))
      throw InputError(fmt::format("{}, but the adapter was trained when {}. Set the key to null", config.quote(key),
                                   stored.quote(key)));
  }
  const std::optional<RunRecord> record = read_record_of_adapter(folder);
  if (record) std::ranges::move(settings_of(record->config, describes_the_model), std::back_inserter(settings));

  constexpr std::string_view kWrapper = "base_model.model.";
  const SafetensorsFolder tensors(folder, kAdapterWeightsFile);
  std::set<std::string> adapted;
  std::set<std::string> saved;
  for (const std::string& tensor : tensors.names()) {
    if (is_spare_copy(tensor)) continue;
    const std::string name = tensor.substr(tensor.starts_with(kWrapper) ? kWrapper.size() : 0);
    const std::size_t mark = name.find(".lora_");
    mark != std::string::npos ? adapted.insert(name.substr(0, mark)) : saved.insert(name.substr(0, name.rfind('.')));
    const Shape shape = tensors.shape(tensor).value_or(Shape{});
    if (record || shape.empty()) continue;
    if (name == "classifier.weight") set("model.num_labels", shape[0]);
    if (name != "lm_head.weight" && !name.ends_with(".embed_tokens.weight") && !name.ends_with(".wte.weight")) continue;
    set("model.vocab_size", shape[0]);
    set("model.tie_word_embeddings", false);  // PEFT trains a copy of a tied table for each of its uses
  }
  if (adapted.empty()) throw InputError(tensors.path() + ": it has no tensor of LoRA's");
  settings.push_back({"lora.target_modules", path, Setting::Form::list, {adapted.begin(), adapted.end()}});
  settings.push_back({"lora.modules_to_save", path, Setting::Form::list, {saved.begin(), saved.end()}});
  for (const Setting& setting : settings) {
    if (!config.given.contains(setting.key)) config.origins.erase(setting.key);  // null asks for the folder's value
  }
  fill_in(config, settings);
}

}  // namespace vit
