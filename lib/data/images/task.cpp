#include "lib/data/images/task.hpp"

#include <fmt/format.h>

#include "lib/base/units.hpp"
#include "lib/data/images/batches.hpp"
#include "lib/data/images/confusion.hpp"

namespace vit {
namespace {

class ImageData final : public Data {
 public:
  explicit ImageData(ImageSplits splits) : splits_(std::move(splits)) {}

  std::string summary() const override {
    if (splits_.train->size() == 0) return counted(splits_.test->size(), "test image");
    return fmt::format("{} training and {} test images", format_count(splits_.train->size()),
                       format_count(splits_.test->size()));
  }

  Checksum checksum() const override { return checksum_of(splits_); }

  std::unique_ptr<BatchSource> batches(const Config& config, Use use, Index threads) const override {
    return image_batches(use == Use::training ? *splits_.train : *splits_.test, config, use, threads);
  }

  std::unique_ptr<Scorer> scorer(const Config& config) const override {
    return make_confusion_matrix(*splits_.test, all_label_names(config));
  }

  void check(const World& world, Index threads) const override {
    for (const Dataset* dataset : {splits_.train.get(), splits_.test.get()})
      check_images(*dataset, Range{0, dataset->size()}.share(world.size(), world.rank()), threads);
  }

  std::optional<std::string> changed_file() const override {
    const std::optional<std::string> file = splits_.train->changed_file();
    return file ? file : splits_.test->changed_file();
  }

 private:
  ImageSplits splits_;
};

class ImageClassification final : public Task {
 public:
  Words words() const override { return {"image", "images", "data.mean and data.std"}; }

  BatchShape batch_shape(const Config& config) const override {
    return {.input_bytes = image_bytes(config), .logits = config.model.num_labels};
  }

  std::shared_ptr<const Data> open(Config& config, const World& world, Use use) const override {
    ImageSplits splits = use == Use::training ? open_images(config, world) : open_test_images(config, world);
    if (config.label_names.empty()) config.label_names = splits.label_names;
    if (use == Use::evaluation && !splits.label_names.empty() && splits.label_names != config.label_names) {
      config.warnings.push_back(
          fmt::format("the model has no labels named as all the classes of {}, so they are matched by their numbers",
                      config.data.path));
    }
    config.warnings.insert(config.warnings.end(), splits.warnings.begin(), splits.warnings.end());
    return image_data(std::move(splits));
  }

  std::optional<Index> known_train_samples(const Config& config) const override {
    if (config.data.source != DataSource::generated) return config.data.max_train_images;
    const Index generated = std::max(kGeneratedSamples, config.train.batch_size);
    return std::min(generated, config.data.max_train_images.value_or(generated));
  }
};

}  // namespace

const Task& image_classification() {
  static const ImageClassification task;
  return task;
}

std::shared_ptr<const Data> image_data(ImageSplits splits) { return std::make_shared<ImageData>(std::move(splits)); }

}  // namespace vit
