#include "lib/engine/run.hpp"

#include <fmt/format.h>

#include "lib/checkpoint/frozen_weights.hpp"
#include "lib/checkpoint/saver.hpp"
#include "lib/checkpoint/write_plan.hpp"
#include "lib/comm/values.hpp"
#include "lib/config/run_files.hpp"
#include "lib/engine/lora.hpp"

namespace vit {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Run::Found, checkpoints, model_step)

namespace {

// Runs `work` on all ranks. If it finds damage on any, all get its description. Any other failure is thrown.
std::optional<std::string> find_damage(const World& world, const std::function<void()>& work) {
  std::optional<std::string> damage;
  world.run_or_fail_on_all_ranks([&] {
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
    world.run_or_fail_on_all_ranks([&] {
      if (damage) throw InputError(*damage);
    });
  } catch (const InputError& error) {
    return error.what();
  }
  return std::nullopt;
}

}  // namespace

Run::Run(const Job& whole, const std::optional<RunRecord>& stored, const World& ranks, bool replaces)
    : job(whole),
      earlier(stored),
      world(ranks),
      overwrite(replaces),
      found(made_on_rank_0(world,
                           [this] {
                             folder.emplace(job, earlier, overwrite);
                             return Found{folder->checkpoints(), folder->model_step()};
                           })),
      plan(make_write_plan(
          job.parameters(), job.mesh,
          [this](const Training& kind) { return Optimizer::slot_names(config.optimizer, config.train, kind); })),
      launch(
          job, world, world.connector(), 0,
          {.first_weights = found.checkpoints.empty(), .host_bytes = Saver::buffer_bytes(config, plan, world.rank())}),
      last_step(std::min(config.train.planned_steps(steps_per_epoch()),
                         config.train.max_steps.value_or(std::numeric_limits<std::uint32_t>::max()))) {}

void Run::resume() {
  directory.require_shared(world);  // or parts that a rank cannot see would be taken for damage
  Parameters& parameters = worker.context().parameters;
  for (const Index saved : found.checkpoints) {
    const std::optional<std::string> damage = find_damage(world, [&] {
      const auto reader = std::make_shared<ShardReader>(directory.path(saved), directory.read_manifest(saved));
      load_shards(*reader, parameters, worker.optimizer().slots(), launch.backend());
      if (!config.lora.r) frozen_weights = weights_in(reader);
      for (const Parameter& one : parameters.all()) {
        if (one.spec.training.frozen && !config.lora.r) parameters.set(one, frozen_weights(one));
      }
      worker.loss_scale().restore(reader->manifest().progress.loss_scale, reader->manifest().progress.calm_steps);
    });
    if (!damage) {
      step = saved;
      return parameters.refresh_compute_weights();
    }
    console.warn(fmt::format("the checkpoint of step {} cannot be used{}: {}", saved,
                             saved == found.checkpoints.back() ? "" : ", so the run goes back to the one before",
                             *damage));
  }
  throw InputError(fmt::format("no checkpoint in {} is whole on every rank, and nothing has been changed. {}",
                               directory.folder(), kHowToStartAnew));
}

History Run::begin(const RunRecord& settled) {
  record = settled;
  world.run_or_fail_on_all_ranks([&] {
    if (folder) folder->create();
  });
  if (step == 0 && config.checkpoint.keep > 0) directory.require_shared(world);
  History history;
  const std::string stored = directory.path(step) + "/" + kFrozenFolder;
  const bool is_stored = made_on_rank_0(world, [&] {
    history = folder->begin(step, record);
    if (stamp_of(stored)) link_folder(stored, directory.frozen_path());
    return stamp_of(stored).has_value();
  });
  history.evaluated =
      made_on_rank_0(world, [&] { return history.evaluated || (step == 0 && !config.model.init_from); });
  if (!config.model.freeze_layers || config.checkpoint.keep == 0) return history;
  if (!is_stored)
    store_frozen_weights(directory.frozen_path(), frozen_weights, job.parameters(), worker.context(), world);
  frozen_weights = weights_in(std::make_shared<ShardReader>(directory.folder(), Manifest{}));
  return history;
}

void Run::export_to(const std::string& path, const HubFiles& files) {
  const ReadShard read = [this](const Parameter& one) {
    const Parameters& all = worker.context().parameters;
    return one.spec.training.frozen ? with_adapters(frozen_weights(one), one, all, config.lora)
                                    : all.download(one.value);
  };
  worker.optimizer().with_ema(
      [&] { export_model(path, files, step, config.output, job.parameters(), worker.context(), read, world); });
}

void Run::export_adapter_as(const char* name) {
  if (!config.lora.r) return;
  worker.optimizer().with_ema(
      [&] { export_peft_folder(config.output.dir + "/" + name, hub_files(), record, job, worker.context(), world); });
}

void Run::warn_of_changed_files() {
  launch.warn_of_replaced_files();
  if (!folder || folder->has_history() || !std::exchange(has_history, false)) return;
  console.warn(fmt::format("{}/{} has been removed or replaced, so this launch's steps are no longer recorded in it",
                           config.output.dir, kMetricsFile));
}

}  // namespace vit
