#include "lib/train/resume.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "lib/checkpoint/shares.hpp"
#include "lib/checkpoint/shelf.hpp"
#include "lib/config/keys.hpp"
#include "lib/config/run_files.hpp"
#include "lib/config/values.hpp"
#include "lib/optim/learning_rate.hpp"

namespace vit {
namespace {

bool may_change(const std::string& key) {
  const std::string section = key.substr(0, key.find('.'));
  return section == "parallel" || section == "device" || section == "cuda" || section == "checkpoint" ||
         section == "output" || key == "data.path" || key == "data.threads" || key == "train.max_steps" ||
         key == "train.epochs";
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

// A cosine spans train.epochs, so the rate jumps when that changes.
void warn_of_moved_schedule(const Config& earlier, const Config& config, Index step, Index steps_per_epoch,
                            Console& console) {
  if (config.schedule.name != LrCurve::cosine || earlier.train.epochs == config.train.epochs ||
      step >= config.train.epochs * steps_per_epoch)
    return;
  console.warn(
      fmt::format("{}, and was {}, which moves the cosine schedule: the learning rate goes from {:.3g} at step {} to "
                  "{:.3g} at step {}. "
                  "To choose the rate yourself, start a new run with a finished run's model as model.init_from",
                  config.quote("train.epochs"), earlier.train.epochs, learning_rate(earlier, steps_per_epoch, step),
                  step, learning_rate(config, steps_per_epoch, step + 1), step + 1));
}

}  // namespace

Config require_same_run(const Config& config, const std::string& earlier_file) {
  const std::vector<Setting> settings = read_config_file(earlier_file);
  Config earlier;  // a key that is newer than the file had its default
  for (const Key& key : config_keys()) {
    if (may_change(key.name) && key.name != "train.epochs") continue;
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
  const Shelf shelf(config.output.dir);
  Worker& worker = launch.worker();
  Parameters& parameters = worker.context().parameters;
  for (const Index step : steps) {
    Manifest manifest;
    Config earlier;
    std::optional<std::string> damage = find_damage(world, [&] { manifest = shelf.read_manifest(step); });
    if (!damage) {
      world.together([&] {
        earlier = require_same_run(config, shelf.path(step) + "/" + kConfigFile);
        if (manifest.data == launch.data_checksum()) return;
        throw InputError(fmt::format("{}, which holds other data than the run in {} was trained on. {}",
                                     config.quote("data.path"), config.output.dir, kHowToStartAnew));
      });
      damage = find_damage(world, [&] {
        load_shards(shelf.path(step), manifest, parameters, worker.optimizer().slots(), launch.backend());
      });
    }
    if (!damage) {
      parameters.publish();
      worker.loss_scale().restore(manifest.progress.loss_scale, manifest.progress.calm_steps);
      warn_of_moved_schedule(earlier, config, step, steps_per_epoch, launch.console());
      return step;
    }
    launch.console().warn(fmt::format("the checkpoint of step {} cannot be used{}: {}", step,
                                      step == steps.back() ? "" : ", so the run goes back to the one before", *damage));
  }
  throw InputError(fmt::format("no checkpoint in {} is whole on every rank, and nothing has been changed. {}",
                               shelf.folder(), kHowToStartAnew));
}

}  // namespace vit
