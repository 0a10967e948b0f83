#include "lib/data/loader.hpp"

#include <atomic>
#include <map>
#include <numeric>
#include <utility>

#include "lib/io/error.hpp"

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

Augmenter augmenter_of(const Config& config, Loader::Use use) {
  return {config, use == Loader::Use::training ? config.data.augment : std::vector<Augment>{}};
}

}  // namespace

Tensor upload_images(const Dataset& dataset, Index image_bytes, Backend& backend, Storage& home) {
  const Tensor images = home.take(dataset.size(), image_bytes, DType::u8);
  const Index at_once = ceil_div(Index{1} << 20U, image_bytes);
  std::vector<std::uint8_t> bytes(at_once * image_bytes);
  for (Index first = 0; first < images.rows; first += at_once) {
    const Range rows{first, std::min(first + at_once, images.rows)};
    for (Index i = rows.begin; i < rows.end; ++i) dataset.read(i, &bytes[(i - first) * image_bytes]);
    backend.run(Upload{bytes.data(), images.row_range(rows)});
  }
  return images;
}

void check_images(const Dataset& dataset, Range images, Index threads) {
  on_threads(images.size(), threads, [&](Index i) { dataset.check(images.begin + i); });
}

bool Loader::takes_stored_images(const Dataset& dataset, const Config& config, Use use) {
  return !dataset.decodes() && !augmenter_of(config, use).needs_host();
}

Loader::Loader(const Dataset& dataset, const Config& config, Use use, Needs needs, LoaderOptions options)
    : dataset_(dataset),
      config_(config),
      training_(use == Use::training),
      needs_(std::move(needs)),
      options_(std::move(options)),
      augmenter_(augmenter_of(config, use)),
      batches_per_epoch_(training_ && config.data.drop_last ? dataset.size() / config.train.batch_size
                                                            : ceil_div(dataset.size(), config.train.batch_size)),
      order_(dataset.size()) {}

const Batch& Loader::get(Index number) {
  const auto finish = [&] {
    if (reading_.valid()) reading_.get();
    if (ahead_number_ != number) prepare(number, ahead_);
  };
  try {
    options_.together ? options_.together(finish) : finish();
  } catch (const InputError& error) {
    if (options_.together) throw;
    throw std::runtime_error(error.what());  // other ranks do not know of this
  }
  std::swap(current_, ahead_);
  ahead_number_ = training_ || number + 1 < batches_per_epoch_ ? number + 1 : -1;
  if (ahead_number_ > 0) reading_ = std::async(std::launch::async, [this] { prepare(ahead_number_, ahead_); });
  return current_;
}

const Batch* Loader::peek() const {
  if (!reading_.valid()) return nullptr;
  reading_.wait();
  return ahead_.number == ahead_number_ ? &ahead_ : nullptr;
}

// Fisher and Yates, with each swap drawn from its position.
void Loader::order_epoch(Index epoch) {
  if (epoch == std::exchange(ordered_epoch_, epoch)) return;
  std::iota(order_.begin(), order_.end(), 0);
  if (!training_ || !config_.data.shuffle) return;
  const RandomStream random{static_cast<std::uint64_t>(config_.seed), Purpose::shuffle};
  for (Index i = 1; i < dataset_.size(); ++i) std::swap(order_[i], order_[pick(random.draw(epoch, i)[0], i + 1)]);
}

Index Loader::image_at(Index number, Index position) const {
  return order_[number % batches_per_epoch_ * config_.train.batch_size + position];
}

void Loader::prepare(Index number, Batch& batch) {
  batch.number = -1;  // until it is whole
  order_epoch(number / batches_per_epoch_);
  const Index first = number % batches_per_epoch_ * config_.train.batch_size;
  batch.size = std::min(config_.train.batch_size, dataset_.size() - first);
  const BatchNeeds needs = needs_(batch.size);

  batch.samples.clear();
  for (Index position = needs.samples.begin; position < needs.samples.end; ++position) {
    Sample sample = augmenter_.needs_host() ? Sample{} : augmenter_.framing(number + 1, position);
    sample.image = static_cast<std::int32_t>(image_at(number, position));
    sample.label = dataset_.label(sample.image);
    if (const Mix mix = augmenter_.choose_mix(number + 1, position, batch.size); mix.share > 0) {
      sample.other_label = dataset_.label(image_at(number, mix.partner));
      sample.other_share = mix.share;
    }
    batch.samples.push_back(sample);
  }
  batch.resident = options_.resident;
  if (!batch.resident.given()) read_images(number, needs, batch);
  batch.number = number;
}

void Loader::read_images(Index number, const BatchNeeds& needs, Batch& batch) {
  std::vector<Index> positions;  // to read: the needed images, and then their partners
  std::map<Index, Index> rows;   // each position's place in that list
  const auto want = [&](Index position) {
    if (rows.emplace(position, std::ssize(positions)).second) positions.push_back(position);
  };
  std::vector<Mix> mixes;
  for (const Range& range : needs.images) {
    for (Index position = range.begin; position < range.end; ++position) {
      batch.samples[position - needs.samples.begin].image = static_cast<std::int32_t>(positions.size());
      want(position);
      mixes.push_back(augmenter_.choose_mix(number + 1, position, batch.size));
    }
  }
  bool mixing = false;
  for (const Mix& mix : mixes) {
    if (mix.share > 0) want(mix.partner);
    mixing = mixing || mix.share > 0;
  }

  const Index bytes = 3 * config_.model.image_size * config_.model.image_size;
  std::vector<std::uint8_t>& images = mixing ? unmixed_ : batch.images;
  images.resize(positions.size() * bytes);
  on_threads(std::ssize(positions), options_.threads, [&](Index row) {
    dataset_.read(image_at(number, positions[row]), &images[row * bytes]);
    if (augmenter_.needs_host()) augmenter_.alter(number + 1, positions[row], &images[row * bytes]);
  });
  if (!mixing) return;
  batch.images.resize(mixes.size() * bytes);
  on_threads(std::ssize(mixes), options_.threads, [&](Index row) {
    const Index partner = mixes[row].share > 0 ? rows.at(mixes[row].partner) : row;
    augmenter_.mix(mixes[row], &images[row * bytes], &images[partner * bytes], &batch.images[row * bytes]);
  });
}

}  // namespace vit
