#include "lib/models/stored_run.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "lib/checkpoint/directory.hpp"
#include "lib/comm/values.hpp"
#include "lib/config/keys.hpp"
#include "lib/config/run_files.hpp"
#include "lib/models/load_config.hpp"
#include "lib/models/migration.hpp"
#include "lib/models/model_folder.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

// These change no result, or none that the listing's checksum would not show.
bool may_change(const std::string& key) {
  const std::string section = key.substr(0, key.find('.'));
  const std::array sections{"parallel", "device", "cuda", "checkpoint", "output"};
  const std::array keys{"data.path",
                        "data.tokenizer",
                        "data.threads",
                        "data.skip_broken_images",
                        "data.skipped_images",
                        "train.epochs",
                        "train.steps",
                        "train.max_steps",
                        "train.eval_every_steps",
                        "train.eval_every_epochs",
                        "train.early_stopping_patience",
                        "train.sample_prompts",
                        "train.sample_tokens"};
  return std::ranges::count(sections, section) > 0 || std::ranges::count(keys, key) > 0;
}

bool sets_lr(const std::string& key) {
  return key == "optimizer.lr" || key == "optimizer.head_lr" || key.starts_with("schedule.");
}

// Damage is reported when the run is resumed.
std::optional<StoredRun> newest_whole(const fs::path& run) {
  const CheckpointDirectory directory(run);
  std::vector<std::string> folders;
  for (const Index step : directory.steps()) folders.push_back(directory.path(step));
  if (stamp_of(run / kModelFolder / kModelFile)) folders.push_back(run);
  for (const std::string& folder : folders) {
    try {
      if (folder == run) return StoredRun{run / kModelFolder, read_record(run)};
      if (!is_checkpoint(folder)) continue;
      StoredRun found{folder, read_record(folder)};
      for (const auto& [name, sum] : read_manifest(folder).files) {
        if (name != kRecordFile) found.record.files[name] = read_text(fs::path(folder) / name, kLargestText);
      }
      return found;
    } catch (const IoError& error) {
      throw IoError(std::string(error.what()) + kTryAgain);
    } catch (const NewerFormat&) {
      throw;
    } catch (const InputError&) {
      continue;
    }
  }
  return std::nullopt;
}

bool has_first_weights(const std::vector<std::string>& files, const RunRecord& run) {
  const World alone = World::alone();
  return run.init_from && FileSet(files, alone).fingerprint(alone, 1, *run.init_from).content == run.init_from->content;
}

// Without LoRA, the run needs nothing more of `model.init_from`, which may be gone, or be a run that has gone on. But
// other weights mean another experiment.
void require_same_start(const Config& config, const RunRecord& run) {
  if (!config.model.init_from || !run.config.model.init_from) return;
  const bool is_in_place = names_the_place(*config.model.init_from, *run.config.model.init_from);
  std::vector<std::string> files;
  try {
    const std::string model = require_model(*config.model.init_from);
    if (is_in_place && (run_of(model) || !run.init_from)) return;
    files = weight_files(model);
  } catch (const InputError&) {
    if (is_in_place) return;
    throw;
  }
  if (has_first_weights(files, run)) return;
  throw InputError(
      fmt::format("{}, which is not known to hold the weights that the run in {} began from. Those were in {}, and the "
                  "run continues "
                  "with that path even if the folder is gone. {}",
                  config.quote("model.init_from"), config.output.dir, *run.config.model.init_from, kHowToStartAnew));
}

void require_same_key(const Config& config, const Config& stored, const std::string& key, bool changes_lr) {
  if (may_change(key) || (changes_lr && sets_lr(key)) || config.show(key) == stored.show(key)) return;
  if (key == "data.eval_split" && !stored.data.eval_split) return;  // the listing shows whether it is the same split
  throw InputError(fmt::format(
      "{}, but {} already holds a run in which it is {}. {}{}", config.quote(key), config.output.dir, stored.show(key),
      sets_lr(key) ? "With --change-lr, that run continues at the new rate. " : "", kHowToStartAnew));
}

}  // namespace

RunRecord read_record(const std::string& folder) {
  if (is_checkpoint(folder)) read_manifest(folder);  // which checks the files
  if (std::optional<RunRecord> older = migrate_record(folder)) return *older;
  const std::string file = fs::path(folder) / kRecordFile;
  return RunRecord::from_json(with_settings({}, read_config_file(fs::path(folder) / kConfigFile)),
                              read_text(file, kLargestText), file);
}

std::vector<Setting> settings_of(const Config& config, const std::function<bool(const std::string&)>& wanted) {
  std::vector<Setting> settings = read_settings(config.to_yaml(), "");
  std::erase_if(settings, [&](const Setting& setting) { return !wanted(setting.key); });
  for (Setting& setting : settings) setting.origin = "as in the run";
  return settings;
}

std::string require_base(const std::optional<std::string>& path, const RunRecord& run) {
  const std::optional<std::string> base = find_model(path.value_or(""));
  if (base && has_first_weights(weight_files(*base), run)) return fs::canonical(*base);
  throw InputError(
      fmt::format("{} {} the base model that the adapter was trained on. At that time it was in {}. Give a folder with "
                  "those weights as model.init_from",
                  path.value_or("model.init_from"), base ? "has other weights than" : "does not hold",
                  run.config.model.init_from.value_or("")));
}

std::optional<StoredRun> find_run(const Config& given, const World& world) {
  std::optional<StoredRun> run;
  const auto texts = made_on_rank_0(world, [&]() -> std::array<std::string, 3> {
    try {
      run = newest_whole(given.output.dir);
    } catch (const fs::filesystem_error&) {
      return {};  // the run's folder says why it cannot be used
    }
    if (!run) return {};
    return {run->folder, run->record.config.to_yaml(), run->record.to_json()};
  });
  if (run || texts[0].empty()) return run;
  return StoredRun{texts[0], RunRecord::from_json(with_settings({}, read_settings(texts[1], "")), texts[2], "")};
}

Config continue_config(Config given, const RunRecord& run, bool changes_lr, const World& world) {
  Config stored = run.config;
  const std::string base = made_on_rank_0(world, [&] {
    if (stored.lora.r) return require_base(given.model.init_from ? given.model.init_from : stored.model.init_from, run);
    require_same_start(given, run);
    return std::string();
  });
  if (stored.lora.r) given.model.init_from = stored.model.init_from = base;
  world.run_or_fail_on_all_ranks([&] {
    const bool is_pretrained = given.model.init_from && stored.model.init_from;
    if (is_pretrained) given.model.init_from = stored.model.init_from;
    for (const Key& key : config_keys()) {
      if (given.given.contains(key.name)) require_same_key(given, stored, key.name, changes_lr);
    }
    const std::vector<Setting> kept = settings_of(stored, [&](const std::string& key) {
      const bool was_open = !stored.given.contains(key) || key == "precision" || (key == "model.type" && is_pretrained);
      return was_open && !given.given.contains(key) && !may_change(key);
    });
    given = with_settings(given, kept);
    for (const char* key : {"model.init_from", "model.type"}) require_same_key(given, stored, key, changes_lr);
    complete_config(given);
    for (const Key& key : config_keys()) require_same_key(given, stored, key.name, changes_lr);
  });
  return given;
}

}  // namespace vit
