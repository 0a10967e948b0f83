#pragma once

#include <map>
#include <string>

#include "lib/config/config.hpp"
#include "lib/io/event_file.hpp"
#include "lib/io/folder_lock.hpp"

namespace vit {

struct StepRecord {
  Index step;
  Index epoch;
  double loss;
  double grad_norm;
  double lr;
  Index images;
  double seconds;
  std::optional<double> loss_scale;          // in fp16
  Index comm_bytes;                          // the most that one rank sent
  std::map<std::string, Index> group_bytes;  // the most that one rank sent in each group
};

struct EvalRecord {
  Index step;
  double loss;
  Index correct;
  Index total;

  double accuracy() const { return static_cast<double>(correct) / static_cast<double>(total); }
};

// The number of images for each pair of a true and a predicted label that occurs.
using Confusion = std::map<std::pair<Index, Index>, Index>;

// What metrics.jsonl held when a run began.
struct History {
  Index steps = 0;         // that it has a line for, up to the one that the run continues from
  Index last_step = 0;     // of all
  bool evaluated = false;  // whether the step that the run continues from has been
};

// `output.dir`, as rank 0 keeps it. A lock keeps other runs out for as long as this one lives.
class RunFolder {
 public:
  // Changes nothing. Throws InputError if a live run has the folder, or if a run's work there would be lost without
  // `overwrite`. With it, the folder counts as empty, and `begin` removes that work.
  RunFolder(const Config& config, bool overwrite);

  static std::string model_path(const Config& config);

  const std::vector<Index>& checkpoints() const { return checkpoints_; }  // their steps, newest first
  Index model_step() const { return model_step_; }                        // 0 without a whole model
  bool has_damaged_model() const { return has_model_ && model_step_ == 0; }
  bool lockable() const { return lock_->is_enforced(); }
  bool has_history() const { return metrics_->is_at_its_path(); }  // false once metrics.jsonl has been removed

  // Creates and locks the folder, if it was not there at the start.
  void create();

  // Makes the folder that of a run which has taken `step` steps. Throws InputError if it cannot be read or written to.
  History begin(Index step);

  void record(const StepRecord& step);
  void record(const EvalRecord& eval);
  void record(Index step, const Confusion& confusion) const;  // replaces that of an earlier step
  void sync();                                                // from any thread

 private:
  void lock();
  void protect_files() const;
  void remove_results() const;

  const Config& config_;
  bool overwrite_;
  std::optional<FolderLock> lock_;
  std::optional<File> metrics_;
  std::optional<EventFile> events_;  // the same lines, for TensorBoard
  std::vector<Index> checkpoints_;
  bool has_model_ = false;
  Index model_step_ = 0;
};

}  // namespace vit
