#pragma once

#include <functional>
#include <future>

#include "lib/checkpoint/directory.hpp"
#include "lib/checkpoint/export.hpp"
#include "lib/config/config.hpp"
#include "lib/parallel/parameters.hpp"

namespace vit {

// Writes checkpoints while training goes on. Each rank copies its part of the state into a buffer, and a thread writes
// that to the rank's part. Once the ranks find that all have done so, another thread on rank 0 commits the checkpoint.
// All ranks make the same calls, between steps. If a part cannot be written, all throw RunError.
class Saver {
 public:
  enum class Pace : std::uint8_t { overlapped, at_once };

  // `plan` has all but the progress and the checksums. `tensors` are those that this rank
  // writes. `files` are the run's record, by which a checkpoint serves as a model. `before_commit` runs on rank 0's
  // thread.
  Saver(const Config& config, const World& world, Backend& backend, Manifest plan, std::vector<Tensor> tensors,
        HubFiles files, std::function<void()> before_commit);

  // The most host memory that a rank's saver takes.
  static Index buffer_bytes(const Config& config, const Manifest& plan, int rank);

  // Waits for the last checkpoint first, if that is still being written.
  void save(const Progress& progress, Pace pace);

  // Commits the last checkpoint if it is ready, and never waits for the disk.
  void advance();

  // Returns when the last checkpoint is durable.
  void finish();

 private:
  void write(Index most_buffered);
  void download(Range values);
  void commit();

  const Config& config_;
  const World& world_;
  Backend& backend_;
  CheckpointDirectory directory_;
  Manifest manifest_;
  HubFiles texts_;  // with the config
  std::vector<Tensor> tensors_;
  std::function<void()> before_commit_;
  std::vector<float> buffer_;
  std::future<Checksum> writing_;  // these two come last, so that they are waited for before the rest is destroyed
  std::future<void> committing_;
};

}  // namespace vit
