#include "lib/config/config.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "lib/base/error.hpp"
#include "lib/base/text.hpp"
#include "lib/config/keys.hpp"
#include "lib/config/suggestions.hpp"
#include "lib/config/values.hpp"

namespace vit {
namespace {

void apply(Config& config, const Setting& setting) {
  if (setting.form == Setting::Form::anchor) {
    return config.warnings.push_back(
        fmt::format("{0}: {1} is not a config key, so it only holds an anchor; name it x-{1} if that is meant",
                    setting.origin, printable(setting.key)));
  }
  const Key* key = find_key(setting.key);
  if (key == nullptr) {
    const auto& keys = config_keys();
    const auto inside =
        std::find_if(keys.begin(), keys.end(), [&](const Key& k) { return k.name.starts_with(setting.key + "."); });
    if (inside == keys.end()) throw InputError(setting.origin + ": " + unknown_key(setting.key));
    if (setting.form == Setting::Form::null) return;
    throw InputError(
        fmt::format("{}: {} is a section, with keys such as {}", setting.origin, setting.key, inside->name));
  }
  try {
    key->read(config, setting);
  } catch (const values::BadValue& error) {
    throw InputError(fmt::format("{}: {} {}", setting.origin, setting.key, error.what()));
  }
  config.origins[setting.key] = setting.origin;
}

void warn_of_unused(Config& config) {
  const auto check = [&](bool used, const char* key, const char* cause) { warn_unless_used(config, used, key, cause); };
  const bool adamw = config.optimizer.name != OptimizerKind::sgd;  // Muon leaves some parameters to AdamW
  const bool multistep = config.schedule.name == LrCurve::multistep;
  check(adamw, "optimizer.betas", "optimizer.name");
  check(adamw, "optimizer.eps", "optimizer.name");
  check(config.optimizer.name != OptimizerKind::adamw, "optimizer.momentum", "optimizer.name");
  check(config.optimizer.name == OptimizerKind::muon, "optimizer.muon_convolutions", "optimizer.name");
  check(config.model.stem_channels.size() > 1, "model.stem_init", "model.stem_channels");
  check(multistep, "schedule.milestones", "schedule.name");
  check(multistep, "schedule.gamma", "schedule.name");
  const bool decays = config.schedule.name == LrCurve::cosine || config.schedule.name == LrCurve::linear;
  check(decays, "schedule.decay_steps", "schedule.name");
  check(decays, "schedule.min_lr", "schedule.name");
  check(!config.schedule.warmup_steps, "schedule.warmup_epochs", "schedule.warmup_steps");
  check(!config.train.steps, "train.epochs", "train.steps");
  check(!config.train.eval_every_steps, "train.eval_every_epochs", "train.eval_every_steps");
  check(config.parallel.sharding_size > 1, "parallel.sharding_stage", "parallel.sharding_size");
  check(config.parallel.tp_size > 1, "parallel.sequence_parallel", "parallel.tp_size");
  check(config.parallel.sep_size > 1, "parallel.sep_mode", "parallel.sep_size");
  check(config.train.sample_prompts > 0, "train.sample_tokens", "train.sample_prompts");
  check(config.checkpoint.keep > 0, "checkpoint.every_steps", "checkpoint.keep");
  check(config.checkpoint.keep > 0, "checkpoint.every_epochs", "checkpoint.keep");
  check(config.checkpoint.keep > 0, "checkpoint.every_minutes", "checkpoint.keep");
  check(config.data.source == DataSource::files, "data.path", "data.source");
  const auto augments = [&](Augment kind) { return std::ranges::count(config.data.augment, kind) > 0; };
  check(augments(Augment::crop), "data.crop_padding", "data.augment");
  check(augments(Augment::rand_augment), "data.rand_augment_ops", "data.augment");
  check(augments(Augment::rand_augment), "data.rand_augment_magnitude", "data.augment");
  check(augments(Augment::random_resized_crop), "data.crop_scale", "data.augment");
  check(augments(Augment::erase), "data.erase_prob", "data.augment");
  check(augments(Augment::mixup), "data.mixup_alpha", "data.augment");
  check(augments(Augment::cutmix), "data.cutmix_alpha", "data.augment");
}

// Such a path is legal, but seldom what was meant.
void warn_of_paths(Config& config) {
  const auto check = [&](const char* key, const std::string& path) {
    const char* doubt = nullptr;
    if (path.starts_with('~') || path.starts_with('$')) doubt = "is taken as it stands; only ~/ is expanded";
    if (!is_utf8(path)) doubt = "is not UTF-8, so its accents may not be those of the folder's name";
    if (doubt != nullptr) config.warnings.push_back(fmt::format("{}, which {}", printable(config.quote(key)), doubt));
  };
  check("data.path", config.data.path);
  check("output.dir", config.output.dir);
}

void refuse_if(bool wrong, const Config& config, const char* key, const char* problem, const char* cause) {
  if (wrong) throw InputError(fmt::format("{}, which {} when {}", config.quote(key), problem, config.quote(cause)));
}

void check_schedule(const Config& config) {
  const ScheduleConfig& schedule = config.schedule;
  if (schedule.name != LrCurve::cosine && schedule.name != LrCurve::linear) return;
  if (schedule.min_lr > config.optimizer.lr)
    throw InputError(
        fmt::format("{}, which is too large when {}", config.quote("schedule.min_lr"), config.quote("optimizer.lr")));
  if (schedule.warmup_steps && schedule.decay_steps)
    require_at_most(config, *schedule.warmup_steps + 1, "schedule.warmup_steps", *schedule.decay_steps,
                    "schedule.decay_steps");
}

void check_fine_tuning(const Config& config) {
  const Index frozen = config.model.freeze_layers.value_or(0);
  const bool tied = config.model.tie_word_embeddings == true;
  const bool has_head_lr = config.optimizer.head_lr.has_value();
  refuse_if(frozen != kAllLayers && frozen > config.model.num_hidden_layers, config, "model.freeze_layers",
            "is too large", "model.num_hidden_layers");
  refuse_if(frozen == kAllLayers && tied, config, "model.freeze_layers", "leaves nothing to train",
            "model.tie_word_embeddings");
  refuse_if(has_head_lr && tied, config, "optimizer.head_lr", "has no head of its own", "model.tie_word_embeddings");
  refuse_if(has_head_lr && config.optimizer.lr == 0, config, "optimizer.head_lr", "has no schedule to follow",
            "optimizer.lr");
  refuse_if(config.lora.r && config.model.freeze_layers, config, "model.freeze_layers",
            "must be null, since LoRA freezes the whole model,", "lora.r");
  for (const char* key :
       {"lora.alpha", "lora.dropout", "lora.use_rslora", "lora.target_modules", "lora.modules_to_save"})
    refuse_if(!config.lora.r && config.show(key) != Config{}.show(key), config, key,
              "asks for LoRA, but the whole model would train", "lora.r");
}

}  // namespace

std::string Config::show(const std::string& key) const { return find_key(key)->show(*this); }

std::string Config::quote(const std::string& key) const {
  const auto origin = origins.find(key);
  return fmt::format("{} is {} ({})", key, show(key), origin == origins.end() ? "the default" : origin->second);
}

std::string Config::to_yaml() const {
  std::string text;
  std::string section;
  for (const Key& key : config_keys()) {
    if (section_of(key.name) != section && section_of(key.name) != key.name) {
      section = section_of(key.name);
      text += fmt::format("\n{}:\n", section);
    }
    text += fmt::format("{}{}: {}\n", section.empty() ? "" : "  ", leaf_of(key.name), key.show(*this));
  }
  return text;
}

Config given_config(const std::optional<std::string>& file, const std::vector<std::string>& overrides) {
  std::vector<Setting> settings = file ? read_config_file(values::expand_home(*file)) : std::vector<Setting>{};
  Config config;
  for (const std::string& assignment : overrides) {
    for (const Setting& setting : read_override(assignment)) {
      std::erase_if(settings, [&](const Setting& earlier) { return earlier.key == setting.key; });
      settings.push_back(setting);
    }
  }

  if (file) config.output.dir = "runs/" + std::filesystem::path(*file).stem().string();
  for (const Setting& setting : settings) {
    if (setting.form == Setting::Form::scalar || setting.form == Setting::Form::list) config.given.insert(setting.key);
  }
  return with_settings(config, settings);
}

Config with_settings(Config config, const std::vector<Setting>& settings) {
  for (const Setting& setting : settings) apply(config, setting);
  return config;
}

void fill_in(Config& config, const std::vector<Setting>& settings) {
  const std::map<std::string, std::string> given = config.origins;
  for (const Setting& setting : settings) {
    if (!given.contains(setting.key)) apply(config, setting);
  }
}

bool describes_the_model(const std::string& key) {
  const std::array of_inputs{"data.mean", "data.std", "data.resample", "data.crop_pct", "data.crop_mode"};
  if (key == "model.init_from" || key == "model.freeze_layers") return false;
  return key.starts_with("model.") || std::ranges::count(of_inputs, key) > 0;
}

void require_at_most(const Config& config, Index small, const char* small_key, Index large, const char* large_key) {
  if (small > large)
    throw InputError(fmt::format("{}, which is too large when {}", config.quote(small_key), config.quote(large_key)));
}

void complete_training(Config& config) {
  const OptimizerConfig& optimizer = config.optimizer;
  if (optimizer.name == OptimizerKind::muon) {
    fill_in(config, {{"optimizer.momentum", "the default of muon", Setting::Form::scalar, {"0.95"}}});
    refuse_if(optimizer.momentum >= 1, config, "optimizer.momentum", "must be below 1", "optimizer.name");
  }
  // The default milestones count epochs, of which a run that is measured in steps may have any number.
  if (config.train.steps && !config.origins.contains("schedule.milestones") &&
      !config.origins.contains("schedule.gamma"))
    fill_in(config, {{"schedule.name", "the default with train.steps", Setting::Form::scalar, {"constant"}}});
  if (config.train.metric_for_best_model && !config.data.eval_split)
    config =
        with_settings(config, {{"data.eval_split", "for train.metric_for_best_model", Setting::Form::scalar, {"val"}}});
  refuse_if(config.train.metric_for_best_model && config.data.eval_split == DataSplit::test, config, "data.eval_split",
            "must be val, since the test split may not choose a model,", "train.metric_for_best_model");
  refuse_if(config.train.early_stopping_patience && !config.train.metric_for_best_model, config,
            "train.early_stopping_patience", "has no score to watch", "train.metric_for_best_model");
  check_fine_tuning(config);
  check_schedule(config);
}

void warn_unless_used(Config& config, bool used, const char* key, const char* cause) {
  if (used || config.show(key) == Config{}.show(key)) return;
  config.warnings.push_back(fmt::format("{}, which has no effect when {}", config.quote(key), config.quote(cause)));
}

void warn_of_doubtful_keys(Config& config) {
  warn_of_unused(config);
  warn_of_paths(config);
}

}  // namespace vit
