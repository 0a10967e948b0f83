#pragma once

#include <string>

#include "lib/engine/event_file.hpp"
#include "lib/engine/records.hpp"
#include "lib/engine/run_record.hpp"
#include "lib/platform/folder_lock.hpp"

namespace vit {

// What metrics.jsonl held when a run began.
struct History {
  Index steps = 0;         // how many steps have a line, up to the one that the run continues from
  Index last_step = 0;     // the last step that has a line
  bool evaluated = false;  // whether the step that the run continues from has been evaluated
};

// `output.dir`, as rank 0 keeps it. A lock keeps other runs out for as long as this one lives.
class RunFolder {
 public:
  // Changes no result. Throws InputError if a live run has the folder, or if a run's work there would be lost without
  // `overwrite`. With it, the folder counts as empty, and `begin` removes that work.
  RunFolder(const Job& job, const std::optional<RunRecord>& earlier, bool overwrite);

  static std::string model_path(const Config& config);

  // The model's files but for its weights. They are made at the run's start, and its record keeps them.
  const HubFiles& hub_files() const { return hub_files_; }

  const std::vector<Index>& checkpoints() const { return checkpoints_; }  // their steps, newest first
  Index model_step() const { return model_step_; }                        // 0 without a whole model
  bool has_damaged_model() const { return has_model_ && model_step_ == 0; }
  const std::vector<Index>& evaluations() const { return evaluations_; }  // the steps that have one in metrics.jsonl
  bool has_history() const { return metrics_->is_at_its_path(); }         // false once metrics.jsonl has been removed

  // Creates and locks the folder, if it was not there at the start.
  void create();

  // Makes the folder that of a run which has taken `step` steps. Throws InputError if it cannot be read or written to.
  History begin(Index step, const RunRecord& record);

  void record(const StepRecord& step);
  void record(Index step, const EvalRecord& eval, const Scorer& scorer);
  void sync();  // from any thread

 private:
  void lock();
  void protect_files(bool has_record) const;
  void remove_results() const;

  const Config& config_;
  const char* targets_;  // what a step's line calls them
  HubFiles hub_files_;
  bool overwrite_;
  std::optional<FolderLock> lock_;
  std::optional<File> metrics_;
  std::optional<EventFile> events_;  // the same lines, for TensorBoard
  std::string lines_;                // of metrics.jsonl, until the run begins
  std::vector<Index> checkpoints_;
  std::vector<Index> evaluations_;
  bool has_model_ = false;
  Index model_step_ = 0;
};

}  // namespace vit
