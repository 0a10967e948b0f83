#pragma once

#include <functional>
#include <future>
#include <vector>

#include "kernels/arena.hpp"
#include "lib/data/augment.hpp"
#include "lib/data/dataset.hpp"

namespace vit {

// What one rank needs of a batch, as positions in it.
struct BatchNeeds {
  Range samples;
  std::vector<Range> images;  // within `samples`
};

struct Batch {
  Index size = 0;                    // over all ranks
  std::vector<Sample> samples;       // the needed ones
  std::vector<std::uint8_t> images;  // the needed ones, back to back
  Tensor resident;                   // given in their place: all of the data set's images, in the backend's memory
  Index number = 0;
};

// Every image of a data set, one to a row.
Tensor upload_images(const Dataset& dataset, Index image_bytes, Backend& backend, Storage& home);

// Checks those images, as far as that is cheap. Throws InputError.
void check_images(const Dataset& dataset, Range images, Index threads);

struct LoaderOptions {
  Index threads = 1;
  // Runs work on all ranks, and gives them all the error of any. With it a broken image is an InputError.
  std::function<void(const std::function<void()>&)> together;
  Tensor resident;
};

// Cuts a data set into batches, and reads the next one on threads while the caller works on this one.
// A batch depends on its number alone, never on the ones that were read before it.
class Loader {
 public:
  enum class Use : std::uint8_t { training, evaluation };  // evaluation takes every image once, in order and as it is
  using Needs = std::function<BatchNeeds(Index batch_size)>;

  Loader(const Dataset& dataset, const Config& config, Use use, Needs needs, LoaderOptions options = {});

  // Whether batches are made of the data set's own bytes, which may then stay in the backend's memory.
  static bool takes_stored_images(const Dataset& dataset, const Config& config, Use use);

  Index batches_per_epoch() const { return batches_per_epoch_; }

  // `number` counts from 0 through all epochs. The batch is valid until the next call.
  const Batch& get(Index number);

  // Waits for the batch after the last that was got. It is null if there is none, or if `get` is going to throw.
  const Batch* peek() const;

 private:
  void prepare(Index number, Batch& batch);
  void order_epoch(Index epoch);
  void read_images(Index number, const BatchNeeds& needs, Batch& batch);
  Index image_at(Index number, Index position) const;

  const Dataset& dataset_;
  const Config& config_;
  bool training_;
  Needs needs_;
  LoaderOptions options_;
  Augmenter augmenter_;
  Index batches_per_epoch_;
  std::vector<Index> order_;
  Index ordered_epoch_ = -1;
  std::vector<std::uint8_t> unmixed_;  // the images that a batch is mixed from
  Batch current_;
  Batch ahead_;
  Index ahead_number_ = -1;
  std::future<void> reading_;  // last, so that it is waited for before the rest is destroyed
};

}  // namespace vit
