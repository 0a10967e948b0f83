#include "lib/data/images/dataset.hpp"

#include <fmt/format.h>

#include <array>
#include <cmath>
#include <filesystem>
#include <map>
#include <numeric>
#include <set>

#include "lib/base/error.hpp"
#include "lib/base/text.hpp"
#include "lib/data/images/cifar.hpp"
#include "lib/data/images/image_folder.hpp"
#include "lib/data/task.hpp"

namespace vit {
namespace {

using Names = std::vector<std::string>;

// The first images of each class, in their order. Each class gets one, and then its share.
std::vector<Index> choose_images(const Dataset& dataset, Index classes, Index count) {
  std::vector<double> class_sizes(classes);
  std::vector<double> places(dataset.size());  // in their classes
  for (Index i = 0; i < dataset.size(); ++i) places[i] = class_sizes[dataset.label(i)]++;
  for (Index i = 0; i < dataset.size(); ++i) places[i] /= class_sizes[dataset.label(i)];
  std::vector<Index> chosen(dataset.size());
  std::iota(chosen.begin(), chosen.end(), 0);
  std::sort(chosen.begin(), chosen.end(),
            [&](Index a, Index b) { return std::pair(places[a], a) < std::pair(places[b], b); });
  chosen.resize(std::min(count, dataset.size()));
  std::sort(chosen.begin(), chosen.end());
  return chosen;
}

// Some of a data set's images, with its classes numbered anew.
class Selection final : public Dataset {
 public:
  Selection(std::shared_ptr<const Dataset> whole, std::optional<Index> most, std::vector<int> labels)
      : whole_(std::move(whole)), labels_(std::move(labels)) {
    if (most) chosen_ = choose_images(*whole_, std::ssize(labels_), *most);
  }
  Selection(std::shared_ptr<const Dataset> whole, std::vector<Index> chosen, Index classes)
      : whole_(std::move(whole)), labels_(classes), chosen_(std::move(chosen)) {
    std::iota(labels_.begin(), labels_.end(), 0);
  }

  Index size() const override { return chosen_ ? std::ssize(*chosen_) : whole_->size(); }
  int label(Index index) const override { return labels_[whole_->label(place(index))]; }
  void read(Index index, const ChooseBox& choose, std::uint8_t* pixels) const override {
    whole_->read(place(index), choose, pixels);
  }
  bool decodes() const override { return whole_->decodes(); }
  void check(Index index) const override { whole_->check(place(index)); }
  std::vector<std::uint64_t> fingerprint() const override {
    return size() > 0 ? whole_->fingerprint() : std::vector<std::uint64_t>{};
  }
  std::vector<std::string> paths() const override { return whole_->paths(); }
  std::vector<std::string> replaced_files() const override { return whole_->replaced_files(); }

 private:
  Index place(Index index) const { return chosen_ ? (*chosen_)[index] : index; }

  std::shared_ptr<const Dataset> whole_;
  std::vector<int> labels_;
  std::optional<std::vector<Index>> chosen_;
};

// For data that has no validation split: the last training images of each class take the test set's place.
void hold_out_validation(ImageSplits& data, const Config& config) {
  const Index size = data.train->size();
  const Index count = std::llround(config.data.val_fraction * static_cast<double>(size));
  if (count == 0 || count == size) {
    throw InputError(fmt::format("{}, which leaves no image to {} among the {} of {}",
                                 config.quote("data.val_fraction"), count == 0 ? "score" : "train on", size,
                                 config.data.path));
  }
  std::vector<Index> kept = choose_images(*data.train, data.classes, size - count);
  std::vector<Index> held;
  for (Index i = 0; i < size; ++i) {
    if (!std::ranges::binary_search(kept, i)) held.push_back(i);
  }
  data.test = std::make_shared<Selection>(data.train, std::move(held), data.classes);
  data.train = std::make_shared<Selection>(data.train, std::move(kept), data.classes);
}

void require_path(const Config& config) {
  std::error_code error;
  if (!std::filesystem::exists(config.data.path, error)) {
    throw InputError(
        fmt::format("{}, which {}. Run scripts/download_cifar10.sh, or try the trainer without a download with --set "
                    "data.source=generated",
                    config.quote("data.path"), error ? "cannot be read: " + error.message() : "does not exist"));
  }
}

// Returns what make(the config's source) does.
ImageSplits open_source(const Config& config, const DataRequest& request, const World& world,
                        const std::function<ImageSplits(const ImageSplits&)>& make) {
  std::optional<ImageSplits> data;
  if (is_generated(config, world)) {
    data = generate_images(config.model.image_size, config.model.num_labels,
                           std::max(kGeneratedSamples, config.train.batch_size));
    data->scoring = choose_scoring(config, request, true, true);
  } else {
    world.run_or_fail_on_all_ranks([&] { require_path(config); });
    data = open_cifar(config.data.path, Resize::of(config), world);
    if (data) data->scoring = choose_scoring(config, request, false, true);
    if (data && data->scoring.held_out) world.run_or_fail_on_all_ranks([&] { hold_out_validation(*data, config); });
  }
  if (!data) data = open_image_folder(config, request, world);
  if (data) {
    world.run_or_fail_on_all_ranks([&] { data = make(*data); });
    return *data;
  }
  throw InputError(config.data.path +
                   ": this does not hold CIFAR-10's data_batch_1.bin or data_batch_1, CIFAR-100's train.bin or train, "
                   "or unpacked images as CLASS/IMAGE or with a metadata.csv. scripts/download_cifar10.sh fetches "
                   "CIFAR-10");
}

// Each class's place among the model's names, or nothing if one is not there.
std::vector<int> find_labels(const std::vector<std::string>& names, const std::vector<std::string>& known) {
  std::map<std::string, int> places;
  for (int place = 0; place < std::ssize(known); ++place) places.emplace(known[place], place);
  std::vector<int> labels;
  for (const std::string& name : names) {
    const auto found = places.extract(name);
    if (found.empty()) return {};
    labels.push_back(found.mapped());
  }
  return labels;
}

ImageSplits select(ImageSplits data, const Config& config, const Names& known, std::optional<Index> most_train_images) {
  std::vector<int> labels = find_labels(data.label_names, known);
  if (labels.empty()) {
    labels.resize(data.classes);
    std::iota(labels.begin(), labels.end(), 0);
  } else {
    data.label_names = known;
    data.classes = std::ssize(known);
  }
  if (config.model.num_labels < data.classes) {
    throw InputError(
        fmt::format("{}, but {} has {} classes", config.quote("model.num_labels"), config.data.path, data.classes));
  }
  data.train = std::make_shared<Selection>(data.train, most_train_images, labels);
  data.test = std::make_shared<Selection>(data.test, config.data.max_test_images, labels);
  return data;
}

ImageSplits select_for_training(const ImageSplits& whole, const Config& config, const Names& known) {
  ImageSplits data = select(whole, config, known, config.data.max_train_images);
  const ClassWeights weights = config.train.class_weights.value_or(ClassWeights{.balanced = true});
  if (!weights.balanced && std::ssize(weights.listed) != config.model.num_labels)
    throw InputError(fmt::format("{}, but {}", config.quote("train.class_weights"), config.quote("model.num_labels")));
  if (config.train.metric_for_best_model == "top5_accuracy" && config.model.num_labels <= 5) {
    throw InputError(fmt::format("{}, which is always 1 for the {} classes of {}; choose by accuracy or loss",
                                 config.quote("train.metric_for_best_model"), config.model.num_labels,
                                 config.data.path));
  }
  if (data.train->size() < config.train.batch_size && config.data.drop_last) {
    throw InputError(
        fmt::format("{}, but {}; lower it, or set data.drop_last to false", config.quote("train.batch_size"),
                    data.train->size() < whole.train->size()
                        ? config.quote("data.max_train_images")
                        : fmt::format("{} has only {} training images", config.data.path, data.train->size())));
  }
  return data;
}

// If the model's own names are numbers, they are meant, and not the labels' places.
std::optional<int> label_of_number(int number, const Config& config, const Names& names) {
  const bool has_numbers = !names.empty() && label_number(names[0]).has_value();
  const Index label =
      has_numbers ? std::ranges::find(names, std::optional(number), label_number) - names.begin() : number;
  return Range{0, config.model.num_labels}.contains(label) ? std::optional(static_cast<int>(label)) : std::nullopt;
}

// By convention a model's labels are the sorted classes, but only a full set shows their places. Names that differ
// from the model's are no such set, unless they are WordNet's numbers, as ImageNet's are.
bool goes_by_order(const ImageSplits& data, const Config& config, const Names& known) {
  const auto is_synset = [](const std::string& name) {
    return name.starts_with('n') && name.size() == 9 && label_number(name.substr(1));
  };
  return data.label_names.empty() || (data.classes == config.model.num_labels &&
                                      (known.empty() || std::ranges::all_of(data.label_names, is_synset)));
}

// A class with no test image need not be known to the model. Folders that are named by number hold that label.
ImageSplits select_for_testing(ImageSplits data, const Config& config, const Names& known) {
  std::set<int> tested;
  for (Index i = 0; i < data.test->size() && !data.label_names.empty(); ++i) tested.insert(data.test->label(i));
  std::vector<std::string> names;
  std::vector<int> numbers;
  for (const int label : tested) {
    const int number = label_number(names.emplace_back(data.label_names[label])).value_or(-1);
    if (const std::optional<int> own = label_of_number(number, config, known)) numbers.push_back(*own);
  }
  std::vector<int> found = find_labels(names, known);
  if (found.empty() && numbers.size() == names.size()) found = numbers;
  if (found.empty() && goes_by_order(data, config, known)) {
    data = select(data, config, known, 0);
    if (!known.empty()) data.label_names = known;
    return data;
  }
  if (found.empty()) {
    std::ranges::stable_partition(names, [&](const std::string& name) { return std::ranges::count(known, name) == 0; });
    throw InputError(fmt::format(
        R"({} has the class "{}", and the model has no such label. Name each class as id2label in the model's )"
        "config.json does, or by its label's number, from 0 to {}",
        config.data.path, printable(names.at(0)), config.model.num_labels - 1));
  }
  std::vector<int> labels(data.classes);
  for (std::size_t i = 0; const int label : tested) labels[label] = found[i++];
  data.train = std::make_shared<Selection>(data.train, 0, labels);
  data.test = std::make_shared<Selection>(data.test, config.data.max_test_images, labels);
  data.label_names = known;
  data.classes = config.model.num_labels;
  return data;
}

ImageSplits adopt(const ImageSplits& data, Config config, Names known) {
  if (config.model.num_labels != data.classes && !config.given.contains("model.num_labels")) {
    config.model.num_labels = data.classes;
    config.origins["model.num_labels"] = "the classes of " + config.data.path;
    known.clear();
  }
  // A pretrained head that has these very classes keeps their order.
  const bool has_all = find_labels(data.label_names, known).size() == known.size();
  if (!data.label_names.empty() && (!has_all || known.empty())) known = data.label_names;
  ImageSplits chosen = select_for_training(data, config, known);
  chosen.label_names = known;
  return chosen;
}

}  // namespace

Scoring choose_scoring(const Config& config, const DataRequest& request, bool has_val, bool has_test) {
  const std::optional<DataSplit> asked = config.data.eval_split;
  if (has_test && asked != DataSplit::val) return {DataSplit::test};
  const bool may_hold_out = request.phase == Phase::training || request.is_own;
  if (asked != DataSplit::test && (has_val || may_hold_out)) return {DataSplit::val, !has_val};
  if (!asked) return {DataSplit::train};
  throw InputError(
      fmt::format("{}, but {} has no such split with labels", config.quote("data.eval_split"), config.data.path));
}

ImageSplits open_images(const Config& config, const DataRequest& request, const World& world) {
  const Names known = std::ssize(request.model.classes) == config.model.num_labels ? request.model.classes : Names{};
  return open_source(config, request, world, [&](const ImageSplits& data) {
    return request.phase == Phase::training ? adopt(data, config, known) : select_for_testing(data, config, known);
  });
}

std::string unnamed_label(std::size_t label) { return fmt::format("LABEL_{}", label); }

std::optional<int> label_number(const std::string& name) {
  const bool is_number = !name.empty() && name.size() < 10 && name.find_first_not_of("0123456789") == std::string::npos;
  return is_number ? std::optional(std::stoi(name)) : std::nullopt;
}

std::vector<std::string> all_label_names(std::vector<std::string> names, const Config& config) {
  while (std::ssize(names) < config.model.num_labels) names.push_back(unnamed_label(names.size()));
  names.resize(config.model.num_labels);
  return names;
}

Checksum checksum_of(const ImageSplits& data) {
  if (data.checksum) return *data.checksum;
  std::vector<std::uint64_t> words;
  for (const Dataset* dataset : {data.train.get(), data.test.get()}) {
    words.push_back(dataset->size());
    for (Index i = 0; i < dataset->size(); ++i) words.push_back(dataset->label(i));
    for (const std::uint64_t word : dataset->fingerprint()) words.push_back(word);
  }
  return checksum(std::as_bytes(std::span(words)));
}

}  // namespace vit
