#include "lib/engine/resume.hpp"

#include <fmt/format.h>

#include "lib/checkpoint/directory.hpp"
#include "lib/checkpoint/write_plan.hpp"
#include "lib/engine/run_record.hpp"

namespace vit {
namespace {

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

}  // namespace

Index resume(const Config& config, const World& world, Launch& launch, const std::vector<Index>& steps) {
  const CheckpointDirectory directory(config.output.dir);
  Worker& worker = launch.worker();
  Parameters& parameters = worker.context().parameters;
  for (const Index step : steps) {
    Manifest manifest;
    std::optional<std::string> damage = find_damage(world, [&] { manifest = directory.read_manifest(step); });
    if (!damage) {
      damage = find_damage(world, [&] {
        load_shards(directory.path(step), manifest, parameters, worker.optimizer().slots(), launch.backend());
      });
    }
    if (!damage) {
      parameters.refresh_compute_weights();
      worker.loss_scale().restore(manifest.progress.loss_scale, manifest.progress.calm_steps);
      return step;
    }
    launch.console().warn(fmt::format("the checkpoint of step {} cannot be used{}: {}", step,
                                      step == steps.back() ? "" : ", so the run goes back to the one before", *damage));
  }
  throw InputError(fmt::format("no checkpoint in {} is whole on every rank, and nothing has been changed. {}",
                               directory.folder(), kHowToStartAnew));
}

}  // namespace vit
