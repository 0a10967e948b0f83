#include "lib/data/images/image_folder.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "lib/base/error.hpp"
#include "lib/base/text.hpp"
#include "lib/base/unicode.hpp"
#include "lib/base/units.hpp"
#include "lib/data/images/folder_splits.hpp"
#include "lib/data/images/image_files.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

// As CBOR, since a file's name need not be UTF-8.
FolderSplits list_once(const Config& config, const DataRequest& request, const World& world) {
  std::string bytes;
  world.together([&] {
    if (world.rank() != 0) return;
    const auto own = fs::is_directory(config.data.path) ? find_splits(config, request) : FolderSplits{};
    Json::to_cbor(Json::array({own.train, own.test, own.train_source, own.test_source, own.warnings}), bytes);
  });
  world.broadcast(bytes);
  const Json json = Json::from_cbor(bytes);
  return {json[0].get<ImagesByClass>(), json[1].get<ImagesByClass>(), json[2], json[3],
          json[4].get<std::vector<std::string>>()};
}

void leave_out(FolderSplits& splits, const std::vector<std::string>& skipped) {
  const std::set<std::string> names(skipped.begin(), skipped.end());
  for (ImagesByClass* split : {&splits.train, &splits.test}) {
    for (auto& [name, images] : *split)
      std::erase_if(images, [&](const std::string& image) { return names.contains(image); });
    std::erase_if(*split, [](const auto& one) { return one.second.empty(); });
  }
}

std::vector<std::string> skip_broken(FolderSplits& splits, const Config& config, const World& world, Use use) {
  std::vector<std::string> skipped;
  std::vector<std::string> images;
  std::vector<std::string> paths;
  for (const ImagesByClass* split : {&splits.train, &splits.test}) {
    if (split == &splits.train && use == Use::evaluation && !splits.test.empty()) continue;
    for (const auto& [name, own] : *split) images.insert(images.end(), own.begin(), own.end());
  }
  paths.reserve(images.size());
  for (const std::string& image : images) paths.push_back(fs::path(config.data.path) / image);
  for (const auto& [index, fault] : find_broken_images(paths, config, world)) {
    skipped.push_back(images[index]);
    splits.warnings.push_back(fault + "; it is skipped");
  }
  leave_out(splits, skipped);
  return skipped;
}

std::vector<std::string> classes_of(const FolderSplits& splits) {
  std::set<std::string> all;
  for (const ImagesByClass* split : {&splits.train, &splits.test}) {
    for (const auto& [name, images] : *split) all.insert(name);
  }
  std::vector<std::string> names(all.begin(), all.end());
  if (std::ranges::all_of(names, [](const auto& name) { return label_number(name).has_value(); }))
    std::ranges::sort(names, {}, [](const std::string& name) { return std::pair(label_number(name), name); });
  return names;
}

void warn_of_classes(FolderSplits& splits, const std::vector<std::string>& classes, const std::string& path) {
  std::vector<std::string> untrained;
  std::map<std::string, std::string> by_letters;
  for (const std::string& name : classes) {
    if (!splits.train.empty() && !splits.train.contains(name)) untrained.push_back(name);
    std::string letters = folded(name);
    letters.erase(letters.find_last_not_of(". ") + 1);
    if (const auto [other, is_new] = by_letters.emplace(letters, name); !is_new && name.size() > 1)
      splits.warnings.push_back(
          fmt::format("{} has the classes {} and {}, which look like one class that is spelled in two ways", path,
                      printable(other->second), printable(name)));
  }
  if (untrained.empty()) return;
  splits.warnings.push_back(fmt::format("{} has {} with test images but no training images, such as {}", path,
                                        counted(std::ssize(untrained), "class", "classes"), printable(untrained[0])));
}

ImageList with_labels(const fs::path& root, const ImagesByClass& split, const std::vector<std::string>& classes) {
  const std::string prefix = root / "";
  ImageList list;
  for (int label = 0; const std::string& name : classes) {
    if (const auto found = split.find(name); found != split.end()) {
      for (const std::string& image : found->second) list.paths.push_back(prefix + image);
    }
    list.labels.resize(list.paths.size(), label++);
  }
  return list;
}

}  // namespace

std::optional<ImageSplits> open_image_folder(const Config& config, const DataRequest& request, const World& world) {
  const Use use = request.use;
  const std::string& path = config.data.path;
  FolderSplits splits = list_once(config, request, world);
  if (splits.train.empty() && splits.test.empty()) return std::nullopt;
  const bool has_split = !splits.test.empty();
  leave_out(splits, config.data.skipped_images);
  leave_out(splits, request.skipped);
  const std::vector<std::string> skipped =
      config.data.skip_broken_images && !request.is_own ? skip_broken(splits, config, world, use) : request.skipped;
  if (!has_split && use == Use::evaluation && !request.is_own) {
    std::swap(splits.train, splits.test);
    splits.test_source = "all of " + splits.train_source;
  } else if (!has_split) {
    hold_out(splits, config.data.val_fraction);
  }
  if (splits.test.empty())
    throw InputError(path + ": there is no image to score, and no class has two so that one could be held out");
  if (use == Use::training && splits.train.size() == 1) {
    throw InputError(
        fmt::format("{}: there is only one class to train on, {}, and a classifier needs two. Each class needs a "
                    "folder of its own, or a label in metadata.csv",
                    path, printable(splits.train.begin()->first)));
  }

  const std::vector<std::string> classes = classes_of(splits);
  warn_of_classes(splits, classes, path);
  ImageSplits data{.classes = std::ssize(classes), .warnings = splits.warnings};
  data.skipped = skipped;
  data.held_out = !has_split && (use == Use::training || request.is_own);
  data.sources =
      (use == Use::training ? "trains on " + splits.train_source + " and " : "") + "scores " + splits.test_source;
  for (const std::string& name : classes) data.label_names.push_back(is_utf8(name) ? name : printable(name));
  const ImageList train = with_labels(path, splits.train, classes);
  const ImageList test = with_labels(path, splits.test, classes);
  std::vector<std::string> paths = train.paths;
  paths.insert(paths.end(), test.paths.begin(), test.paths.end());
  std::ranges::sort(paths);
  data.files = std::make_shared<const FileSet>(std::move(paths), world);
  data.train = open_image_files(use == Use::training ? train : ImageList{}, data.files, config);
  data.test = open_image_files(test, data.files, config);
  return data;
}

}  // namespace vit
