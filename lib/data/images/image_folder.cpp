#include "lib/data/images/image_folder.hpp"

#include <fmt/format.h>

#include <cmath>
#include <filesystem>
#include <ranges>

#include "lib/base/text.hpp"
#include "lib/base/unicode.hpp"
#include "lib/base/units.hpp"
#include "lib/comm/values.hpp"
#include "lib/data/images/folder_splits.hpp"
#include "lib/data/images/image_files.hpp"

namespace vit {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ListedImage, path, split, label, source, is_missing)

namespace {

namespace fs = std::filesystem;
using ListedImages = std::vector<ListedImage>;
using ClassNames = std::vector<std::string>;

// Makes `fraction` of each class's training images the validation split. The choice depends on their names alone.
void hold_out(ListedImages& images, double fraction) {
  std::map<std::string, std::map<std::pair<Checksum, std::string>, DataSplit*>> drawn;
  for (ListedImage& image : images) {
    const Checksum number = checksum(fs::path(image.path).filename().string());
    if (image.split == DataSplit::train) drawn[image.label][{number, image.path}] = &image.split;
  }
  for (const auto& [label, own] : drawn) {
    const Index share = std::max<Index>(std::lround(fraction * static_cast<double>(own.size())), 1);
    std::for_each_n(own.begin(), std::min(share, std::ssize(own) - 1), [](auto& one) { *one.second = DataSplit::val; });
  }
  std::ranges::stable_sort(images, {},
                           [](const auto& image) { return image.split == DataSplit::val ? image.path : ""; });
}

// Of all that decides each image's part in a job. It is the same for training and for evaluation.
Checksum checksum_of(const ListedImages& images, const Scoring& scoring) {
  std::string text = fmt::format("{} {}", static_cast<int>(scoring.split), scoring.held_out);
  for (const ListedImage& image : images)
    text +=
        fmt::format("\n{}/{}/{}", fs::path(image.path).filename().string(), static_cast<int>(image.split), image.label);
  return checksum(text);
}

// In the order of their bytes, or of their values if all are numbers.
ClassNames classes_of(const ListedImages& images, DataSplit split, const std::string& path) {
  std::set<std::string> all;
  for (const ListedImage& image : images) {
    if (image.split == split) all.insert(image.label);
  }
  std::map<std::string, std::string> by_letters;
  for (const std::string& name : all) {
    std::string letters = label_number(name) ? std::to_string(label_number(name).value_or(0)) : folded(name);
    letters.erase(letters.find_last_not_of(". ") + 1);
    if (const auto [other, is_new] = by_letters.emplace(letters, name); !is_new && name.size() > 1)
      throw InputError(
          fmt::format(R"({}: "{}" and "{}" look like one class)", path, printable(other->second), printable(name)));
  }
  ClassNames names(all.begin(), all.end());
  if (std::ranges::count(names, std::optional<int>{}, label_number) == 0) std::ranges::sort(names, {}, label_number);
  return names;
}

ImageList images_of(const ListedImages& images, DataSplit split, const ClassNames& classes, const fs::path& folder) {
  std::map<std::string, int> labels;
  for (const std::string& name : classes) labels.emplace(name, labels.size());
  ImageList list;
  for (const ListedImage& image : images) {
    if (image.split != split) continue;
    if (!labels.contains(image.label)) {
      throw InputError(fmt::format(R"({}: its class "{}" has no training image. Correct the name, or add the image or )"
                                   "its folder to data.skipped_images",
                                   (folder / image.path).string(), printable(image.label)));
    }
    list.push_back({folder / image.path, labels[image.label]});
  }
  std::ranges::stable_sort(list, {}, &LabelledFile::label);
  return list;
}

}  // namespace

std::optional<ImageSplits> open_image_folder(const Config& config, const DataRequest& request, const World& world) {
  const fs::path folder = config.data.path;
  const bool trains = request.phase == Phase::training;
  const std::set known(request.model.classes.begin(), request.model.classes.end());
  ListedImages images = made_on_rank_0(
      world, [&] { return fs::is_directory(folder) ? list_images(config.data, known) : ListedImages{}; });
  if (images.empty()) return std::nullopt;
  const auto has = [&](DataSplit split) { return std::ranges::count(images, split, &ListedImage::split) > 0; };
  const auto source = [&](DataSplit split) { return std::ranges::find(images, split, &ListedImage::split)->source; };
  const bool has_val = has(DataSplit::val);  // which nothing replaces, even if it has no labels
  const auto ignored = std::ranges::stable_partition(images, [](const auto& image) { return !image.label.empty(); });
  const std::string note = ignored.empty() ? ""
                                           : fmt::format("; ignores {} without a label, such as {}",
                                                         counted(std::ssize(ignored), "image"), ignored[0].path);
  images.erase(ignored.begin(), ignored.end());

  ImageSplits data{.skipped = request.skipped};
  const auto paths = [&](std::optional<DataSplit> split) {
    ClassNames own;
    for (const ListedImage& image : images) {
      if (image.split == split.value_or(image.split)) own.push_back(folder / image.path);
    }
    std::ranges::sort(own);
    return own;
  };
  const auto skip = [&](const ClassNames& checked) {
    for (const auto& [index, fault] : find_broken_images(checked, config, world)) {
      data.skipped.push_back(checked[index].substr((folder / "").string().size()));
      data.warnings.push_back(fault + "; it is skipped");
    }
    const std::set skipped(data.skipped.begin(), data.skipped.end());
    std::erase_if(images, [&](const ListedImage& image) { return skipped.contains(image.path); });
  };
  data.scoring = choose_scoring(config, request, has_val, has(DataSplit::test));  // which no skipped image changes
  for (const ListedImage& row : images | std::views::filter(&ListedImage::is_missing))
    data.warnings.push_back(fmt::format(R"({}: "{}" is not there; it is skipped)", row.source, printable(row.path)));
  std::erase_if(images, std::mem_fn(&ListedImage::is_missing));
  skip(config.data.skip_broken_images && trains && !request.is_own ? paths({}) : ClassNames{});
  data.checksum = checksum_of(images, data.scoring);
  const DataSplit scored = data.scoring.split;
  if (data.scoring.held_out) hold_out(images, config.data.val_fraction);
  if (config.data.skip_broken_images && !trains) skip(paths(scored));

  const ClassNames classes = classes_of(images, trains ? DataSplit::train : scored, folder);
  if (!has(scored) || (trains && classes.size() < 2)) {
    throw InputError(fmt::format(
        "{}: there is {}. Each class needs two images or more, as CLASS/IMAGE or with their labels in a metadata.csv{}",
        folder.string(),
        !trains || classes.size() > 1 ? "no labelled image to score that can be read"
        : classes.empty()             ? "no labelled image to train on"
                                      : "only one class, " + printable(classes[0]),
        printable(note)));
  }
  data.files = std::make_shared<const FileSet>(paths({}), world);
  data.classes = std::ssize(classes);
  for (const std::string& name : classes) data.label_names.push_back(is_utf8(name) ? name : printable(name));
  data.sources =
      (trains ? "trains on " + source(DataSplit::train) + " and " : "") + "scores " +
      (data.scoring.held_out ? fmt::format("{:g}% of each class, which is held out", 100 * config.data.val_fraction)
                             : source(scored)) +
      note;
  data.train = open_image_files(trains ? images_of(images, DataSplit::train, classes, folder) : ImageList{}, data.files,
                                config, Phase::training);
  data.test = open_image_files(images_of(images, scored, classes, folder), data.files, config, Phase::evaluation);
  return data;
}

}  // namespace vit
