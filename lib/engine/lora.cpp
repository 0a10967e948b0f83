#include "lib/engine/lora.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <regex>

#include "lib/base/error.hpp"
#include "lib/base/text.hpp"
#include "lib/checkpoint/hub_layout.hpp"
#include "lib/config/keys.hpp"
#include "lib/config/run_files.hpp"

namespace vit {
namespace {

std::string module_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }

// Each has a dot at both ends.
std::array<std::string, 2> spellings_of(const std::string& module, const Model& model) {
  return {"." + module + ".", model.tensor_names().respell("." + module + ".")};
}

std::string name_in_memory(const std::string& module, const Model& model) {
  const std::string dotted = spellings_of(module, model)[1];
  return dotted.substr(1, dotted.size() - 2);
}

bool is_target(const std::string& module, const ModuleNames& wanted, const Model& model) {
  return std::ranges::any_of(spellings_of(module, model), [&](const std::string& dotted) {
    if (!wanted.is_regex)
      return std::ranges::any_of(wanted.names,
                                 [&](const std::string& name) { return dotted.ends_with("." + name + "."); });
    return wanted.names[0] == "all-linear" ||
           std::regex_match(dotted.substr(1, dotted.size() - 2), std::regex(wanted.names[0]));
  });
}

// Whether the module, or one that it lies in, has one of these names.
bool is_saved(const std::string& module, std::span<const std::string> names, const Model& model) {
  return std::ranges::any_of(spellings_of(module, model), [&](const std::string& dotted) {
    return std::ranges::any_of(
        names, [&](const std::string& name) { return dotted.find("." + name + ".") != std::string::npos; });
  });
}

// Those whose tensors a parameter holds.
std::set<std::string> modules_of(const ParameterSpec& spec) {
  std::set<std::string> modules;
  for (const HubLayout::Part& part : spec.hub.parts) modules.insert(module_of(part.tensor));
  if (modules.empty()) modules.insert(module_of(spec.name));
  if (spec.tied) modules.insert(module_of(kHeadTensor));
  return modules;
}

bool is_adapter(const ParameterSpec& spec) { return spec.kind == ParameterSpec::Kind::adapter; }

// A name that all blocks have stands once, without the block's number.
std::set<std::string> shortened(const std::set<std::string>& modules, Index blocks) {
  const std::regex block(R"(^.*?\.\d+\.)");
  std::map<std::string, std::vector<std::string>> by_end;
  for (const std::string& module : modules) by_end[std::regex_replace(module, block, "")].push_back(module);
  std::set<std::string> names;
  for (const auto& [end, whole] : by_end) {
    if (std::ssize(whole) == blocks) names.insert(end);
    if (std::ssize(whole) != blocks) names.insert(whole.begin(), whole.end());
  }
  return names;
}

std::string peft_config(const Job& job, const StageParameters& stages) {
  const LoraConfig& lora = job.config.lora;
  std::set<std::string> targets;
  std::set<std::string> saved;
  bool is_input_major = false;
  for (const auto& stage : stages) {
    for (const ParameterSpec& spec : stage) {
      is_input_major = is_input_major || (spec.block && spec.hub.experts == 0 && !spec.hub.transposed);
      if (is_adapter(spec)) targets.insert(name_in_memory(module_of(module_of(spec.name)), *job.model));
      if (!spec.is_of_the_model() || spec.training.frozen) continue;
      for (const std::string& module : modules_of(spec)) saved.insert(name_in_memory(module, *job.model));
    }
  }
  const char* task = job.model->peft_task();
  const nlohmann::ordered_json json{{"peft_type", "LORA"},
                                    {"task_type", task != nullptr ? nlohmann::ordered_json(task) : nullptr},
                                    {"base_model_name_or_path", job.config.model.init_from.value_or("")},
                                    {"r", lora.r.value_or(0)},
                                    {"lora_alpha", lora.alpha_or_default()},
                                    {"lora_dropout", lora.dropout},
                                    {"use_rslora", lora.use_rslora},
                                    {"bias", "none"},
                                    {"fan_in_fan_out", is_input_major},
                                    {"target_modules", shortened(targets, job.config.model.num_hidden_layers)},
                                    {"modules_to_save", saved.empty() ? nullptr : nlohmann::ordered_json(saved)},
                                    {"inference_mode", true}};
  return json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

// What PEFT's files do not say. People publish this folder, so it has nothing of the data but its classes.
std::string record_of_adapter(const RunRecord& run) {
  nlohmann::json json = nlohmann::json::parse(RunRecord{.init_from = run.init_from, .classes = run.classes}.to_json());
  std::string yaml;
  for (const Key& key : config_keys()) {
    if (describes_the_model(key.name)) yaml += fmt::format("{}: {}\n", key.name, key.show(run.config));
  }
  json["config"] = yaml;
  return json.dump(2) + "\n";
}

}  // namespace

AdapterRule adapter_rule(const Model& model, const Config& config) {
  const LoraConfig& lora = config.lora;
  const auto targets = [&model, &lora](const std::string& module) {
    return !is_saved(module, lora.modules_to_save, model) &&
           (!lora.target_modules || is_target(module, *lora.target_modules, model));
  };
  return {lora.r.value_or(0), lora.scale(), static_cast<float>(lora.dropout), static_cast<std::uint64_t>(config.seed),
          targets};
}

bool trains_whole(const ParameterSpec& spec, const Model& model, const Config& config) {
  if (spec.in_head && model.peft_task() == nullptr) return true;
  return std::ranges::any_of(modules_of(spec), [&](const std::string& module) {
    return is_saved(module, config.lora.modules_to_save, model);
  });
}

void require_lora_modules(const Model& model, const Config& config) try {
  const auto refuse = [&](const char* key, const std::string& problem) {
    throw InputError(fmt::format("{} ({}): {}", key,
                                 config.origins.contains(key) ? config.origins.at(key) : "the default", problem));
  };
  Config alone = config;
  alone.parallel = {};
  const std::vector<ParameterSpec> specs = Job(model, alone, 1).parameters().front();
  std::set<std::string> adapted;
  std::set<std::string> saved;
  std::set<std::string> linear;
  for (const ParameterSpec& spec : specs) {
    if (is_adapter(spec)) adapted.insert(module_of(module_of(spec.name)));
    for (const AdapterSpec& one : adapters_of(spec, 1)) linear.insert(name_in_memory(one.module, model));
    if (!spec.is_of_the_model() || spec.training.frozen) continue;
    for (const std::string& module : modules_of(spec)) {
      const bool is_named = spec.tied || spec.in_head || is_saved(module, config.lora.modules_to_save, model);
      const bool is_a_module = spec.name.ends_with(".weight") || spec.name.ends_with(".bias");
      if (!is_named)
        refuse("lora.modules_to_save", fmt::format("it must have all of {} or none, since they are one matrix here",
                                                   fmt::join(modules_of(spec), ", ")));
      if (!is_a_module)
        refuse("lora.modules_to_save", "only linear layers, norms and tables can train whole, and not " + spec.name);
      saved.insert(module);
    }
  }
  std::erase_if(linear, [](const std::string& module) { return module.ends_with(".gate"); });  // a router
  const ModuleNames wanted = config.lora.target_modules.value_or(ModuleNames{{"all-linear"}, true});
  for (const std::string& name : wanted.names) {
    if (std::ranges::any_of(adapted, [&](const std::string& module) {
          return is_target(module, {{name}, wanted.is_regex}, model);
        }))
      continue;
    refuse("lora.target_modules",
           fmt::format("{} matches none of the layers that can take an adapter, which are {:.400}{}", printable(name),
                       fmt::format("{}", fmt::join(shortened(linear, config.model.num_hidden_layers), ", ")),
                       wanted.is_regex ? ". A list of names needs brackets" : ""));
  }
  for (const std::string& name : config.lora.modules_to_save) {
    if (std::ranges::none_of(saved, [&](const std::string& module) { return is_saved(module, {&name, 1}, model); }))
      refuse("lora.modules_to_save", "the model has no module " + printable(name));
  }
} catch (const std::regex_error& error) {
  throw InputError(
      fmt::format("{}, which is no regular expression: {}", config.quote("lora.target_modules"), error.what()));
}

std::vector<float> with_adapters(std::vector<float> shard, const Parameter& weight, const Parameters& all,
                                 const LoraConfig& lora) {
  const auto find = [&](const ParameterSpec& spec) {
    return std::ranges::find(all.all(), spec.name, [](const Parameter& one) { return one.spec.name; });
  };
  const auto read = [&](const ParameterSpec& spec, Range rows, Range /*cols*/) {  // which are all that this rank has
    return all.download(find(spec)->value.row_range(rows.relative_to(find(spec)->rows)));
  };
  for (const AdapterSpec& adapter : adapters_of(weight.spec, lora.r.value_or(0))) {
    if (find(adapter.a) != all.all().end()) merge_adapter(adapter, lora.scale(), read, weight.rows, weight.cols, shard);
  }
  return shard;
}

// With a config.json, transformers would take the folder for a model's.
void export_peft_folder(const std::string& folder, HubFiles files, const RunRecord& record, const Job& job,
                        const Context& context, const World& world) {
  const StageParameters stages = job.parameters();
  files.erase(kModelFile);
  files[kAdapterFile] = peft_config(job, stages);
  files[kAdapterRecordFile] = record_of_adapter(record);
  const auto names = [&](const ParameterSpec& spec, const std::string& tensor) {
    std::vector<std::string> stored;
    if (spec.training.frozen || spec.training.is_statistic) return stored;
    stored.push_back(job.model->tensor_names().respell(tensor));
    if (spec.tied) stored.emplace_back(kHeadTensor);
    for (std::string& name : stored) name.insert(0, "base_model.model.");
    return stored;
  };
  export_adapter(folder, files, names, stages, context, world);
}

}  // namespace vit
