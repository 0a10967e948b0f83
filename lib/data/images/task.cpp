#include "lib/data/images/task.hpp"

#include <fmt/format.h>
#include <utility>

#include "lib/base/text.hpp"
#include "lib/base/units.hpp"
#include "lib/data/images/batches.hpp"
#include "lib/data/images/confusion.hpp"
#include "lib/data/images/image_files.hpp"

namespace vit {
namespace {

// Such as "cat 90+10, dog 45+5". Of very many classes it shows the smallest.
std::string class_sizes(const ImageSplits& splits) {
  constexpr std::size_t kMostShown = 120;
  constexpr std::size_t kLineWidth = 100;
  std::vector<std::array<Index, 3>> classes(splits.label_names.size());  // training images, test images, and the label
  for (Index label = 0; label < std::ssize(classes); ++label) classes[label][2] = label;
  for (Index i = 0; i < splits.train->size(); ++i) ++classes[splits.train->label(i)][0];
  for (Index i = 0; i < splits.test->size(); ++i) ++classes[splits.test->label(i)][1];
  std::string text = "\nclasses  training+test images";
  if (classes.size() > kMostShown) {
    std::ranges::sort(classes);
    text += fmt::format(", up to {}+{}; the smallest of {}", classes.back()[0], classes.back()[1],
                        format_count(std::ssize(classes)));
    classes.resize(10);
  }
  for (char separator = ':'; const auto& [training, test, label] : classes) {
    text += std::exchange(separator, ',');
    text += text.size() - text.rfind('\n') > kLineWidth ? "\n         " : " ";
    text += fmt::format("{} {}+{}", printable(splits.label_names[label]), training, test);
  }
  return text;
}

std::string summary_of(const ImageSplits& splits) {
  const std::string sources = splits.sources.empty() ? "" : "\nsplits   " + escape_line(splits.sources);
  if (splits.train->size() == 0) return counted(splits.test->size(), "test image") + sources;
  return fmt::format("{} training and {} test images{}{}", format_count(splits.train->size()),
                     format_count(splits.test->size()), sources, sources.empty() ? "" : class_sizes(splits));
}

class ImageData final : public Data {
 public:
  ImageData(ImageSplits splits, Listing listing) : Data(std::move(listing)), splits_(std::move(splits)) {}

  const ImageSplits& splits() const { return splits_; }

  std::unique_ptr<BatchSource> batches(const Config& config, Phase phase, Index threads) const override {
    return image_batches(phase == Phase::training ? *splits_.train : *splits_.test, config, phase, threads);
  }

  std::unique_ptr<Scorer> scorer(const Config& config) const override {
    return make_confusion_matrix(*splits_.test, all_label_names(listing().classes, config));
  }

  std::vector<std::string> check(const World& world, Index threads) const override {
    std::vector<std::string> faults;
    for (const Dataset* dataset : {splits_.train.get(), splits_.test.get()}) {
      const Range own = Range{0, dataset->size()}.share(world.size(), world.rank());
      std::ranges::move(check_images(*dataset, own, threads), std::back_inserter(faults));
    }
    return faults;
  }

  std::vector<std::string> replaced_files() const override {
    std::vector<std::string> files = splits_.train->replaced_files();
    std::ranges::move(splits_.test->replaced_files(), std::back_inserter(files));
    return files;
  }

 private:
  ImageSplits splits_;
};

class ImageClassification final : public Task {
 public:
  Words words() const override {
    return {"image", "images", "data.mean and data.std",
            ". With --set data.skip_broken_images=true, such files are skipped",
            ". More data.threads help, and for large photos so does data.jpeg_draft"};
  }

  BatchShape batch_shape(const Config& config) const override {
    return {.record_size = sizeof(Crop) / sizeof(std::int32_t),
            .input_bytes = image_bytes(config),
            .logits = config.model.num_labels};
  }

  std::shared_ptr<const Data> open(const Config& config, const DataRequest& request,
                                   const World& world) const override {
    ImageSplits splits = open_images(config, request, world);
    Listing listing{.files = splits.files,
                    .scored = splits.scoring.split == DataSplit::val ? DataSplit::val : DataSplit::test,
                    .held_out = splits.scoring.held_out,
                    .scored_files = splits.test->paths(),
                    .classes = splits.label_names,
                    .skipped = splits.skipped,
                    .summary = summary_of(splits),
                    .warnings = splits.warnings};
    world.run_or_fail_on_all_ranks([&] { listing.checksum = checksum_of(splits); });
    if (request.phase == Phase::training && !config.given.contains("model.num_labels"))
      listing.sizes = {{"model.num_labels",
                        "the classes of " + config.data.path,
                        Setting::Form::scalar,
                        {std::to_string(splits.classes)}}};
    return std::make_shared<ImageData>(std::move(splits), std::move(listing));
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

std::shared_ptr<const Data> image_data(ImageSplits splits) {
  return std::make_shared<ImageData>(std::move(splits), Listing{});
}

const ImageSplits& image_splits(const Data& data) { return dynamic_cast<const ImageData&>(data).splits(); }

}  // namespace vit
