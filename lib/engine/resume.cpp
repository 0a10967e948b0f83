#include "lib/engine/resume.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "lib/checkpoint/directory.hpp"
#include "lib/checkpoint/write_plan.hpp"
#include "lib/config/keys.hpp"
#include "lib/config/run_files.hpp"
#include "lib/config/values.hpp"
#include "lib/optim/learning_rate.hpp"

namespace vit {
namespace {

bool sets_length(const std::string& key) { return key == "train.epochs" || key == "train.steps"; }

bool may_change(const std::string& key) {
  const std::string section = key.substr(0, key.find('.'));
  return section == "parallel" || section == "device" || section == "cuda" || section == "checkpoint" ||
         section == "output" || key == "data.path" || key == "data.threads" || key == "train.max_steps" ||
         key == "train.eval_every_steps" || sets_length(key);
}

// Other weights mean another run, but the same ones may have been moved, or named in another way.
bool has_only_moved(const Config& earlier, const Config& config) {
  if (!earlier.model.init_from || !config.model.init_from) return false;
  std::error_code ignored;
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
      throw IoError(
          fmt::format("{}. The checkpoint may be sound, so nothing has been changed; try again", error.what()));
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

}  // namespace

Config require_same_run(const Config& config, const std::string& earlier_file) {
  const std::vector<Setting> settings = read_config_file(earlier_file);
  Config earlier;  // a key that is newer than the file had its default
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
        if (manifest.data == launch.data_checksum()) return;
        throw InputError(fmt::format("{}, which holds other data than the run in {} was trained on. {}",
                                     config.quote("data.path"), config.output.dir, kHowToStartAnew));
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
