#pragma once

#include <chrono>

#include "lib/checkpoint/directory.hpp"
#include "lib/engine/launch.hpp"
#include "lib/engine/run_folder.hpp"

namespace vit {

using Clock = std::chrono::steady_clock;
inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// A launch with its `output.dir`, and how far it has come. All ranks make the same calls.
struct Run {
  struct Found {
    std::vector<Index> checkpoints;  // their steps, newest first
    Index model_step = 0;
  };

  Run(const Job& whole, const std::optional<RunRecord>& stored, const World& ranks, bool replaces);

  // Loads the first checkpoint that all ranks can read, and warns of the others. Throws InputError if there is none.
  void resume();

  // Makes the folder that of a run at `step`, and stores the frozen weights.
  History begin(const RunRecord& settled);

  HubFiles hub_files() const { return folder ? folder->hub_files() : HubFiles{}; }
  void export_to(const std::string& path, const HubFiles& files);
  void export_adapter_as(const char* name);  // if it trains one
  void warn_of_changed_files();
  Index steps_per_epoch() const { return training.batches_per_epoch(); }
  bool is_time_to_evaluate() const {
    return step >= last_step || step % config.train.steps_between_evaluations(steps_per_epoch()) == 0;
  }

  const Job& job;
  const Config& config = job.config;
  const std::optional<RunRecord>& earlier;
  const World& world;
  bool overwrite;
  CheckpointDirectory directory{config.output.dir};
  std::optional<RunFolder> folder;  // on rank 0
  Found found;
  Manifest plan;  // of a checkpoint
  Launch launch;
  Worker& worker = launch.worker();
  Console& console = launch.console();
  Loader training = launch.loader(Phase::training);
  ReadShard frozen_weights = launch.first_weights();  // before they were rounded
  RunRecord record;                                   // once it has begun
  Index step = 0;                                     // the last that was taken
  Index last_step;
  bool has_history = true;
};

}  // namespace vit
