#include "lib/data/images/batches.hpp"

#include <cmath>
#include <map>
#include <numeric>
#include <utility>

#include "lib/data/images/augment.hpp"
#include "lib/data/on_threads.hpp"

namespace vit {
namespace {

// For each label, or nothing if the classes are not weighted.
std::vector<double> class_weights(const Dataset& dataset, const Config& config) {
  const ClassWeights chosen = config.train.class_weights.value_or(ClassWeights{});
  if (!chosen.balanced) return chosen.listed;
  std::vector<double> weights(config.model.num_labels);
  for (Index i = 0; i < dataset.size(); ++i) ++weights[dataset.label(i)];
  for (double& weight : weights) weight = 1 / std::max(weight, 1.0);
  return weights;
}

class ImageBatches final : public BatchSource {
 public:
  ImageBatches(const Dataset& dataset, const Config& config, Phase phase, Index threads)
      : dataset_(dataset),
        config_(config),
        training_(phase == Phase::training),
        augmenter_(config, training_ ? config.data.augment : std::vector<Augment>{}),
        threads_(takes_stored_images() ? 1 : threads),
        batches_per_epoch_(count_batches(dataset.size(), config.train.batch_size, training_ && config.data.drop_last)),
        class_weights_(training_ ? class_weights(dataset, config) : std::vector<double>{}),
        order_(dataset.size()) {}

  Index batches_per_epoch() const override { return batches_per_epoch_; }
  Index targets() const override { return dataset_.size(); }
  bool may_find_damage() const override { return config_.data.source == DataSource::files; }
  void keep_inputs_on(Backend& backend, Storage& home) override;
  void read(Index number, const Needs& needs_of, Batch& batch) override;

 private:
  bool takes_stored_images() const { return !dataset_.decodes() && !augmenter_.needs_host(); }
  void order_epoch(Index epoch);
  void weigh_samples(Index number, Range positions, Batch& batch) const;
  void read_images(Index number, const BatchNeeds& needs, std::vector<Crop>& crops, Batch& batch);
  Index image_at(Index number, Index position) const;

  const Dataset& dataset_;
  const Config& config_;
  bool training_;
  Augmenter augmenter_;
  Index threads_;
  Index batches_per_epoch_;
  std::vector<double> class_weights_;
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
    for (Index i = rows.begin; i < rows.end; ++i) dataset_.read(i, {}, &images[(i - first) * bytes]);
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

  batch.targets.clear();
  std::vector<Crop> crops;
  for (Index position = needs.samples.begin; position < needs.samples.end; ++position) {
    Crop& crop = crops.emplace_back(augmenter_.needs_host() ? Crop{} : augmenter_.framing(number + 1, position));
    crop.image = static_cast<std::int32_t>(image_at(number, position));
    const Mix mix = augmenter_.choose_mix(number + 1, position, batch.size);
    batch.targets.push_back(
        {dataset_.label(crop.image), mix.share > 0 ? dataset_.label(image_at(number, mix.partner)) : 0, mix.share});
  }
  if (!class_weights_.empty()) weigh_samples(number, needs.samples, batch);
  batch.resident = resident_;
  if (!batch.resident.given()) read_images(number, needs, crops, batch);
  batch.records.clear();
  for (const auto& [image, x, y, flip] : crops) batch.records.insert(batch.records.end(), {image, x, y, flip});
}

// The weights of the whole batch have a mean of 1, so the loss is their weighted mean, as in PyTorch.
void ImageBatches::weigh_samples(Index number, Range positions, Batch& batch) const {
  const auto class_weight = [&](Index position) { return class_weights_[dataset_.label(image_at(number, position))]; };
  std::vector<double> weights(batch.size);
  for (Index position = 0; position < batch.size; ++position) {
    const Mix mix = augmenter_.choose_mix(number + 1, position, batch.size);
    weights[position] = std::lerp(class_weight(position), class_weight(mix.partner), double{mix.share});
  }
  const double mean = std::accumulate(weights.begin(), weights.end(), 0.0) / static_cast<double>(batch.size);
  for (Index i = 0; i < positions.size(); ++i)
    batch.targets[i].weight = static_cast<float>(weights[positions.begin + i] / mean);
}

void ImageBatches::read_images(Index number, const BatchNeeds& needs, std::vector<Crop>& crops, Batch& batch) {
  std::vector<Index> positions;  // to read: the needed images, and then their partners
  std::map<Index, Index> rows;   // each position's place in that list
  const auto want = [&](Index position) {
    if (rows.emplace(position, std::ssize(positions)).second) positions.push_back(position);
  };
  std::vector<Mix> mixes;
  for (const Range& range : needs.inputs) {
    for (Index position = range.begin; position < range.end; ++position) {
      crops[position - needs.samples.begin].image = static_cast<std::int32_t>(positions.size());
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
    dataset_.read(image_at(number, positions[row]), augmenter_.resized_crop(number + 1, positions[row]),
                  &images[row * bytes]);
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

std::unique_ptr<BatchSource> image_batches(const Dataset& dataset, const Config& config, Phase phase, Index threads) {
  return std::make_unique<ImageBatches>(dataset, config, phase, threads);
}

}  // namespace vit
