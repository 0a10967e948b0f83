#pragma once

#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/arena.hpp"

namespace vit {

enum class Phase : std::uint8_t { training, evaluation };  // evaluation takes every sample once, in order and as it is

// What one rank needs of a batch.
struct BatchNeeds {
  Range samples;              // positions in the batch
  std::vector<Range> inputs;  // those of `samples` whose input bytes it reads
  Range tokens;               // of each sample, for a task that has a target for each token
};
using Needs = std::function<BatchNeeds(Index batch_size)>;

// A rank's part of a batch. Its rows are the needed samples, or each one's needed tokens if those have the targets.
struct Batch {
  Index size = 0;                       // samples over all ranks
  std::optional<Index> target_count;    // over all ranks, unless every row has a target
  std::optional<Index> token_count;     // likewise, unless none is padding
  std::vector<Target> targets;          // one for each row
  std::vector<std::int32_t> records;    // for each row, what the task gives the model's first layer, such as its token
  std::vector<std::int32_t> positions;  // if documents are isolated: of all tokens of the needed samples, within theirs
  std::vector<std::uint8_t> inputs;     // the needed input bytes, back to back
  Tensor resident;  // given in place of `inputs`: those of the whole data set, in the backend's memory
  Index number = 0;
  double seconds = 0;  // that reading it took
};

// Cuts a data set into batches. A batch depends on its number alone, never on the ones that were read before it.
class BatchSource : public Interface {
 public:
  virtual Index batches_per_epoch() const = 0;
  virtual Index targets() const = 0;         // in the whole data set
  virtual bool may_find_damage() const = 0;  // whether `read` may be the first to notice that a file is broken

  // Lets the source keep all its input bytes on the device, if they fit there and need no work on the host.
  virtual void keep_inputs_on(Backend& /*backend*/, Storage& /*home*/) {}

  // Sets all of the batch but its number, which counts from 0 through all epochs.
  virtual void read(Index number, const Needs& needs, Batch& batch) = 0;
};

// Reads the next batch on a thread while the caller works on this one.
class Loader {
 public:
  // Runs work on all ranks, and gives them all the error of any.
  using Together = std::function<void(const std::function<void()>&)>;

  // With `together`, damage in the data is an InputError on all ranks.
  Loader(std::unique_ptr<BatchSource> source, Phase phase, Needs needs, Together together = {});

  Index batches_per_epoch() const { return source_->batches_per_epoch(); }
  Index targets() const { return source_->targets(); }

  // The batch is valid until the next call.
  const Batch& get(Index number);

  // Whether the batch after the one that `get` last returned has been read, after a wait of at most that long.
  bool is_ready_within(std::chrono::milliseconds wait) const {
    return !reading_.valid() || reading_.wait_for(wait) == std::future_status::ready;
  }

  // Waits for the batch after the one that `get` last returned. It is null if there is none, or if `get` would throw.
  const Batch* peek() const;

 private:
  void read_ahead(Index number);

  std::unique_ptr<BatchSource> source_;
  Phase phase_;
  Needs needs_;
  Together together_;
  Batch current_;
  Batch ahead_;
  Index ahead_number_ = -1;
  std::future<void> reading_;  // last, so that it is waited for before the rest is destroyed
};

// How many batches an epoch of this many samples has.
inline Index count_batches(Index samples, Index batch_size, bool drop_last) {
  return drop_last ? samples / batch_size : ceil_div(samples, batch_size);
}

}  // namespace vit
