#include "lib/engine/resume.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "lib/base/file.hpp"
#include "lib/checkpoint/directory.hpp"
#include "lib/checkpoint/write_plan.hpp"
#include "lib/config/keys.hpp"
#include "lib/config/run_files.hpp"
#include "lib/config/values.hpp"
#include "lib/optim/learning_rate.hpp"

namespace vit {
namespace {

constexpr const char* kTryAgain = ". The checkpoint may be sound, so nothing has been changed; try again";

bool sets_length(const std::string& key) { return key == "train.epochs" || key == "train.steps"; }

bool may_change(const std::string& key) {
  const std::string section = key.substr(0, key.find('.'));
  return section == "parallel" || section == "device" || section == "cuda" || section == "checkpoint" ||
         section == "output" || key == "data.path" || key == "data.threads" || key == "train.max_steps" ||
         key == "train.eval_every_steps" || key == "train.eval_every_epochs" ||
         key == "train.early_stopping_patience" || key == "data.skip_broken_images" || sets_length(key);
}

bool lies_in(const std::filesystem::path& run, const std::filesystem::path& model) {
  return model.parent_path() == run || model.parent_path().parent_path() == run;
}

// Other weights mean another run, but the same ones may have been moved, or named in another way. A run's folder stands
// for its newest checkpoint, and so for another folder once that run has gone on.
bool has_only_moved(const Config& earlier, const Config& config) {
  if (!earlier.model.init_from || !config.model.init_from) return false;
  std::error_code ignored;
  const std::filesystem::path run = std::filesystem::path(*earlier.model.init_from).parent_path().parent_path();
  if (is_checkpoint(*earlier.model.init_from) && lies_in(run, *config.model.init_from)) return true;
  return !std::filesystem::exists(*earlier.model.init_from, ignored) ||
         std::filesystem::equivalent(*earlier.model.init_from, *config.model.init_from, ignored);
}

// Runs `work` on all ranks. If it finds damage on any, all get its description. Any other failure is thrown.
std::optional<std::string> find_damage(const World& world, const std::function<void()>& work) {
  std::optional<std::string> damage;
  world.together([&] {
    try {
      work();
    } catch (const NewerFormat&) {
      throw;
    } catch (const IoError& error) {
      throw IoError(std::string(error.what()) + kTryAgain);
    } catch (const InputError& error) {
      damage = error.what();
    }
  });
  try {
    world.together([&] {
      if (damage) throw InputError(*damage);
    });
  } catch (const InputError& error) {
    return error.what();
  }
  return std::nullopt;
}

// A decay spans the run, so the rate jumps when the run's length changes.
void warn_of_moved_schedule(const Config& earlier, const Config& config, Index step, Index steps_per_epoch,
                            Console& console) {
  const ScheduleConfig& schedule = config.schedule;
  const Index length = config.train.planned_steps(steps_per_epoch);
  const bool spans_run =
      (schedule.name == LrCurve::cosine || schedule.name == LrCurve::linear) && !schedule.decay_steps;
  if (!spans_run || earlier.train.planned_steps(steps_per_epoch) == length || step >= length) return;
  const char* key = config.train.steps || earlier.train.steps ? "train.steps" : "train.epochs";
  console.warn(fmt::format(
      "{}, and was {}, which moves the {} schedule: the learning rate goes from {:.3g} at step {} to {:.3g} at step "
      "{}. "
      "To choose the rate yourself, start a new run with a finished run's model as model.init_from",
      config.quote(key), earlier.show(key), config.show("schedule.name"), learning_rate(earlier, steps_per_epoch, step),
      step, learning_rate(config, steps_per_epoch, step + 1), step + 1));
}

// Empty if the folder has no run to continue. Damage is reported when the run is resumed.
std::string earlier_config(const std::filesystem::path& folder) try {
  constexpr Index kLargest = Index{1} << 20U;
  const CheckpointDirectory directory(folder);
  for (const Index step : directory.steps()) {
    try {
      directory.read_manifest(step);
      return read_text(directory.path(step) + "/" + kConfigFile, kLargest);
    } catch (const IoError&) {
      throw;
    } catch (const InputError&) {
      continue;
    }
  }
  if (!stamp_of(folder / kModelFolder / kModelFile)) return "";
  std::string text = read_text(folder / kConfigFile, kLargest);
  read_settings(text, "");
  return text;
} catch (const IoError& error) {
  throw IoError(std::string(error.what()) + kTryAgain);
} catch (const std::runtime_error&) {
  return "";
}

// A file that has been damaged or mended is no other data to a run that skips broken ones.
void require_same_data(const Config& config, const Manifest& manifest, Launch& launch) {
  if (manifest.data == launch.data_checksum()) return;
  const bool has_same_targets = manifest.targets && manifest.targets == launch.data().targets_checksum();
  if (has_same_targets && config.data.skip_broken_images)
    return launch.console().warn("some files of " + config.data.path +
                                 " have changed since the checkpoint, so the run's results cannot be repeated");
  throw InputError(fmt::format(
      "{}, which holds other data than the run in {} was trained on. {}{}", config.quote("data.path"),
      config.output.dir,
      has_same_targets ? "If an image has only been damaged or mended, --set data.skip_broken_images=true goes on. "
                       : "",
      kHowToStartAnew));
}

}  // namespace

void follow_earlier_run(Config& config, const World& world) {
  std::string text;
  world.together([&] { text = world.rank() == 0 ? earlier_config(config.output.dir) : ""; });
  world.broadcast(text);
  if (text.empty()) return;
  const std::string origin = "the run in " + config.output.dir;
  std::vector<Setting> earlier = read_settings(text, origin);
  const auto add_if_missing = [&](const char* key, const char* value) {
    if (std::ranges::count(earlier, key, &Setting::key) == 0)
      earlier.push_back({key, origin, Setting::Form::scalar, {value}});
  };
  add_if_missing("data.folder_version", "1");
  add_if_missing("data.crop_pct", "1");
  add_if_missing("data.crop_mode", "squash");

  const std::string folder = config.model.init_from.value_or("");
  const auto is_derived = [&](const Setting& setting) {
    const auto given = config.origins.find(setting.key);
    if (setting.key == "data.skipped_images") return true;
    if (given == config.origins.end()) return setting.key == "data.folder_version";
    return !folder.empty() && setting.key != "model.type" && setting.key != "model.num_labels" &&
           (given->second == std::filesystem::path(folder) / kModelFile ||
            given->second == std::filesystem::path(folder) / kPreprocessorFile);
  };
  std::erase_if(earlier, std::not_fn(is_derived));
  for (const Setting& setting : earlier) config.origins.erase(setting.key);
  fill_in(config, earlier);
  config.continues_run = true;
}

Config require_same_run(const Config& config, const std::string& earlier_file) {
  const std::vector<Setting> settings = read_config_file(earlier_file);
  Config earlier;  // a key that is newer than the file had its default
  earlier.data.folder_version = 1;
  for (const Key& key : config_keys()) {
    if (may_change(key.name) && !sets_length(key.name)) continue;
    try {
      for (const Setting& setting : settings) {
        if (setting.key == key.name) key.read(earlier, setting);
      }
    } catch (const values::BadValue& error) {
      throw InputError(fmt::format("{}: {} {}", earlier_file, key.name, error.what()));
    }
    if (may_change(key.name) || (key.name == "model.init_from" && has_only_moved(earlier, config))) continue;
    if (key.show(earlier) != key.show(config)) {
      throw InputError(fmt::format("{}, but {} already holds a run in which it is {}. {}", config.quote(key.name),
                                   config.output.dir, key.show(earlier), kHowToStartAnew));
    }
  }
  return earlier;
}

Index resume(const Config& config, const World& world, Launch& launch, const std::vector<Index>& steps,
             Index steps_per_epoch) {
  const CheckpointDirectory directory(config.output.dir);
  Worker& worker = launch.worker();
  Parameters& parameters = worker.context().parameters;
  for (const Index step : steps) {
    Manifest manifest;
    Config earlier;
    std::optional<std::string> damage = find_damage(world, [&] { manifest = directory.read_manifest(step); });
    if (!damage) {
      world.together([&] {
        earlier = require_same_run(config, directory.path(step) + "/" + kConfigFile);
        require_same_data(config, manifest, launch);
      });
      damage = find_damage(world, [&] {
        load_shards(directory.path(step), manifest, parameters, worker.optimizer().slots(), launch.backend());
      });
    }
    if (!damage) {
      parameters.refresh_compute_weights();
      worker.loss_scale().restore(manifest.progress.loss_scale, manifest.progress.calm_steps);
      warn_of_moved_schedule(earlier, config, step, steps_per_epoch, launch.console());
      return step;
    }
    launch.console().warn(fmt::format("the checkpoint of step {} cannot be used{}: {}", step,
                                      step == steps.back() ? "" : ", so the run goes back to the one before", *damage));
  }
  throw InputError(fmt::format("no checkpoint in {} is whole on every rank, and nothing has been changed. {}",
                               directory.folder(), kHowToStartAnew));
}

}  // namespace vit
