#pragma once

#include <map>
#include <string>

#include "lib/config/config.hpp"
#include "lib/io/event_file.hpp"
#include "lib/io/file.hpp"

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

// `output.dir`, as rank 0 keeps it. A lock on metrics.jsonl keeps other runs out for as long as this one lives.
class RunFolder {
 public:
  // Changes nothing. Throws InputError if a live run has the folder, or if a run there would be overwritten.
  explicit RunFolder(const Config& config);

  static std::string model_path(const Config& config);

  const std::vector<Index>& checkpoints() const { return checkpoints_; }  // their steps, newest first
  Index model_step() const { return model_step_; }                        // 0 without a model
  bool lockable() const { return lockable_; }

  // Makes the folder that of a run which has taken `step` steps, and returns whether that step has been evaluated.
  // Throws InputError if it cannot be written to.
  bool begin(Index step);

  void record(const StepRecord& step);
  void record(const EvalRecord& eval);
  void record(Index step, const Confusion& confusion) const;  // replaces that of an earlier step
  void sync() { metrics_->sync(); }                           // from any thread

 private:
  void lock();
  bool forget_after(Index step);

  const Config& config_;
  std::optional<File> metrics_;
  std::optional<EventFile> events_;  // the same lines, for TensorBoard
  std::vector<Index> checkpoints_;
  Index model_step_ = 0;
  bool lockable_ = true;
};

}  // namespace vit
