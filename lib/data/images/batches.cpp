#include "lib/data/images/batches.hpp"

#include <atomic>
#include <map>
#include <numeric>

#include <utility>
#include "lib/data/images/augment.hpp"

namespace vit {
namespace {

// Calls work(0) to work(count - 1), on this thread and `threads` - 1 others. Images differ in size, so each thread
// takes the next one when it is free.
void on_threads(Index count, Index threads, const std::function<void(Index)>& work) {
  std::atomic<Index> next = 0;
  const auto take_turns = [&] {
    try {
      for (Index i = next++; i < count; i = next++) work(i);
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> others;
  for (Index i = 1; i < std::min(threads, count); ++i) others.push_back(std::async(std::launch::async, take_turns));
  take_turns();
  for (std::future<void>& other : others) other.get();
}

class ImageBatches final : public BatchSource {
 public:
  ImageBatches(const Dataset& dataset, const Config& config, Use use, Index threads)
      : dataset_(dataset),
        config_(config),
        training_(use == Use::training),
        augmenter_(config, training_ ? config.data.augment : std::vector<Augment>{}),
        threads_(takes_stored_images() ? 1 : threads),
        batches_per_epoch_(count_batches(dataset.size(), config.train.batch_size, training_ && config.data.drop_last)),
        order_(dataset.size()) {}

  Index batches_per_epoch() const override { return batches_per_epoch_; }
  Index targets() const override { return dataset_.size(); }
  bool may_find_damage() const override { return dataset_.decodes(); }
  void keep_inputs_on(Backend& backend, Storage& home) override;
  void read(Index number, const Needs& needs_of, Batch& batch) override;

 private:
  bool takes_stored_images() const { return !dataset_.decodes() && !augmenter_.needs_host(); }
  void order_epoch(Index epoch);
  void read_images(Index number, const BatchNeeds& needs, Batch& batch);
  Index image_at(Index number, Index position) const;

  const Dataset& dataset_;
  const Config& config_;
  bool training_;
  Augmenter augmenter_;
  Index threads_;
  Index batches_per_epoch_;
  Tensor resident_;  // every image, one to a row
  std::vector<Index> order_;
  Index ordered_epoch_ = -1;
  std::vector<std::uint8_t> unmixed_;  // the images that a batch is mixed from
};

void ImageBatches::keep_inputs_on(Backend& backend, Storage& home) {
  const Index bytes = image_bytes(config_);
  if (!takes_stored_images() || dataset_.size() > backend.room_for_data() / bytes) return;
  resident_ = home.take(dataset_.size(), bytes, DType::u8);
  const Index at_once = ceil_div(Index{1} << 20U, bytes);
  std::vector<std::uint8_t> images(at_once * bytes);
  for (Index first = 0; first < resident_.rows; first += at_once) {
    const Range rows{first, std::min(first + at_once, resident_.rows)};
    for (Index i = rows.begin; i < rows.end; ++i) dataset_.read(i, &images[(i - first) * bytes]);
    backend.run(Upload{images.data(), resident_.row_range(rows)});
  }
}

// Fisher and Yates, with each swap drawn from its position.
void ImageBatches::order_epoch(Index epoch) {
  if (epoch == std::exchange(ordered_epoch_, epoch)) return;
  std::iota(order_.begin(), order_.end(), 0);
  if (!training_ || !config_.data.shuffle) return;
  const RandomStream random{static_cast<std::uint64_t>(config_.seed), Purpose::shuffle};
  for (Index i = 1; i < dataset_.size(); ++i) std::swap(order_[i], order_[pick(random.draw(epoch, i)[0], i + 1)]);
}

Index ImageBatches::image_at(Index number, Index position) const {
  return order_[number % batches_per_epoch_ * config_.train.batch_size + position];
}

void ImageBatches::read(Index number, const Needs& needs_of, Batch& batch) {
  order_epoch(number / batches_per_epoch_);
  const Index first = number % batches_per_epoch_ * config_.train.batch_size;
  batch.size = std::min(config_.train.batch_size, dataset_.size() - first);
  const BatchNeeds needs = needs_of(batch.size);

  batch.samples.clear();
  for (Index position = needs.samples.begin; position < needs.samples.end; ++position) {
    Sample sample = augmenter_.needs_host() ? Sample{} : augmenter_.framing(number + 1, position);
    sample.input = static_cast<std::int32_t>(image_at(number, position));
    sample.label = dataset_.label(sample.input);
    if (const Mix mix = augmenter_.choose_mix(number + 1, position, batch.size); mix.share > 0) {
      sample.other_label = dataset_.label(image_at(number, mix.partner));
      sample.other_share = mix.share;
    }
    batch.samples.push_back(sample);
  }
  batch.resident = resident_;
  if (!batch.resident.given()) read_images(number, needs, batch);
}

void ImageBatches::read_images(Index number, const BatchNeeds& needs, Batch& batch) {
  std::vector<Index> positions;  // to read: the needed images, and then their partners
  std::map<Index, Index> rows;   // each position's place in that list
  const auto want = [&](Index position) {
    if (rows.emplace(position, std::ssize(positions)).second) positions.push_back(position);
  };
  std::vector<Mix> mixes;
  for (const Range& range : needs.inputs) {
    for (Index position = range.begin; position < range.end; ++position) {
      batch.samples[position - needs.samples.begin].input = static_cast<std::int32_t>(positions.size());
      want(position);
      mixes.push_back(augmenter_.choose_mix(number + 1, position, batch.size));
    }
  }
  bool mixing = false;
  for (const Mix& mix : mixes) {
    if (mix.share > 0) want(mix.partner);
    mixing = mixing || mix.share > 0;
  }

  const Index bytes = image_bytes(config_);
  std::vector<std::uint8_t>& images = mixing ? unmixed_ : batch.inputs;
  images.resize(positions.size() * bytes);
  on_threads(std::ssize(positions), threads_, [&](Index row) {
    dataset_.read(image_at(number, positions[row]), &images[row * bytes]);
    if (augmenter_.needs_host()) augmenter_.alter(number + 1, positions[row], &images[row * bytes]);
  });
  if (!mixing) return;
  batch.inputs.resize(mixes.size() * bytes);
  on_threads(std::ssize(mixes), threads_, [&](Index row) {
    const Index partner = mixes[row].share > 0 ? rows.at(mixes[row].partner) : row;
    augmenter_.mix(mixes[row], &images[row * bytes], &images[partner * bytes], &batch.inputs[row * bytes]);
  });
}

}  // namespace

std::unique_ptr<BatchSource> image_batches(const Dataset& dataset, const Config& config, Use use, Index threads) {
  return std::make_unique<ImageBatches>(dataset, config, use, threads);
}

void check_images(const Dataset& dataset, Range images, Index threads) {
  on_threads(images.size(), threads, [&](Index i) { dataset.check(images.begin + i); });
}

}  // namespace vit
