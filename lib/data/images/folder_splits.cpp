#include "lib/data/images/folder_splits.hpp"

#include <fmt/format.h>

#include <cmath>
#include <filesystem>
#include <set>

#include "lib/base/checksum.hpp"
#include "lib/base/error.hpp"
#include "lib/base/text.hpp"
#include "lib/data/images/folder_classes.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string_view>;

Names training_names() { return {"train", "training"}; }

Names scoring_names(std::optional<DataSplit> preferred) {
  if (preferred == DataSplit::val) return {"val", "valid", "validation", "test", "testing"};
  return {"test", "testing", "val", "valid", "validation"};
}

bool is_named(const std::string& name, const Names& words, bool exactly) {
  return std::ranges::any_of(
      words, [&](std::string_view word) { return exactly ? lower_case(name) == word : has_word(name, word); });
}

bool names_a_split(const std::string& name, bool exactly) {
  return is_named(name, training_names(), exactly) || is_named(name, scoring_names({}), exactly);
}

bool has_folder_named(const FolderTree& root, const Names& words) {
  return std::ranges::any_of(root.folders,
                             [&](const FolderTree& folder) { return is_named(folder.name, words, false); });
}

bool are_all_splits(const FolderTree& root, bool exactly) {
  return !root.folders.empty() && std::ranges::all_of(root.folders, [&](const FolderTree& folder) {
    return names_a_split(folder.name, exactly);
  });
}

int count_splits(const FolderSplits& splits) { return (splits.train.empty() ? 0 : 1) + (splits.test.empty() ? 0 : 1); }

// The splits among the root's folders, by their whole names or by a word in them.
FolderSplits named_splits(const FolderTree& root, bool exactly, const Config& config, const DataRequest& request) {
  ClassFinder finder(config, request.model.classes);
  std::set<const FolderTree*> taken;
  const auto next_split = [&](const Names& words) {
    for (const std::string_view word : words) {
      for (const FolderTree& folder : root.folders) {
        if (!is_named(folder.name, {word}, exactly) || !taken.insert(&folder).second) continue;
        if (LabelledSplit split = finder.classes_in(folder, &root, std::string(word)); !split.classes.empty())
          return split;
      }
    }
    return LabelledSplit{};
  };
  LabelledSplit train = next_split(training_names());
  finder.follow(train);

  // A competition's test/unknown/ is no split to score. A trained model may know classes that `train` lacks.
  const auto is_shared = [&](const auto& one) {
    const bool is_models =
        request.use == Use::evaluation && !request.is_own && std::ranges::count(request.model.classes, one.first) > 0;
    return train.classes.empty() || train.classes.contains(one.first) || is_models;
  };
  std::vector<std::string> warnings;
  LabelledSplit test = next_split(scoring_names(config.data.eval_split));
  while (!test.classes.empty() && std::ranges::none_of(test.classes, is_shared)) {
    warnings.push_back(fmt::format("{} shares no class with {}, so it is not scored", test.source, train.source));
    test = next_split(scoring_names(config.data.eval_split));
  }
  for (const FolderTree& folder : root.folders) {
    if (!taken.contains(&folder) && !names_a_split(folder.name, true))
      finder.leave_out(folder, "beside the splits that are used");
  }
  std::ranges::move(finder.warnings(), std::back_inserter(warnings));
  return {std::move(train.classes), std::move(test.classes), train.source, test.source, warnings};
}

FolderSplits in_any_form(const FolderTree& root, const Config& config, const DataRequest& request) {
  const FolderTree* only = root.folders.size() == 1 ? root.folders.data() : nullptr;
  if (only != nullptr && has_folder_named(*only, training_names()) && has_folder_named(*only, scoring_names({})))
    return in_any_form(*only, config, request);

  FolderSplits exact = named_splits(root, true, config, request);
  if (count_splits(exact) == 2) return exact;
  // One loose name alone, such as "bullet train", is more likely a class.
  FolderSplits loose = named_splits(root, false, config, request);
  if (count_splits(loose) == 2) return loose;
  if (count_splits(exact) == 1) return exact;
  if (count_splits(loose) == 1 && are_all_splits(root, false)) return loose;

  ClassFinder finder(config, request.model.classes);
  LabelledSplit whole = finder.classes_in(root, nullptr, "");
  if (only != nullptr && whole.source.starts_with(only->path)) return in_any_form(*only, config, request);
  const bool are_splits =
      are_all_splits(root, true) || (are_all_splits(root, false) && has_folder_named(root, training_names()));
  if (are_splits && whole.classes.contains(root.folders.back().name)) {
    throw InputError(
        fmt::format("{}: the images here have no labels. Put them in a folder for each class, or add a metadata.csv "
                    "with the columns file_name and label",
                    (fs::path(config.data.path) / root.folders.back().path).string()));
  }
  return {.train = std::move(whole.classes), .train_source = whole.source, .warnings = finder.warnings()};
}

}  // namespace

// A folder beside the splits may be vast or unreadable, so the others are entered only if the splits are not enough.
FolderSplits find_splits(const Config& config, const DataRequest& request) {
  const DataConfig& data = config.data;
  LeftOut left_out;
  const FolderTree named =
      read_folder_tree(data.path, left_out, [](const std::string& name) { return names_a_split(name, true); });
  // Without the tables beside the splits, which may name images in the other folders.
  FolderSplits splits = named_splits({.folders = named.folders}, true, config, request);
  const bool are_enough = !splits.test.empty() && (request.use == Use::evaluation || !splits.train.empty());
  if (!are_enough) splits = in_any_form(read_folder_tree(data.path, left_out), config, request);
  std::ranges::move(left_out.warnings(), std::back_inserter(splits.warnings));
  return splits;
}

void hold_out(FolderSplits& splits, double fraction) {
  for (auto& [name, images] : splits.train) {
    const auto size = std::ssize(images);
    const Index count =
        std::min<Index>(std::max<Index>(std::lround(fraction * static_cast<double>(size)), 1), size - 1);
    std::vector<std::pair<Checksum, std::string>> drawn;
    for (const std::string& image : images) drawn.emplace_back(checksum(fs::path(image).filename().string()), image);
    std::ranges::sort(drawn);
    std::set<std::string> held;
    for (const auto& [number, image] : std::span(drawn).first(count)) held.insert(image);
    if (count > 0) splits.test[name].assign(held.begin(), held.end());
    std::erase_if(images, [&](const std::string& image) { return held.contains(image); });
  }
  splits.test_source = fmt::format("{:g}% of each class, which is held out", 100 * fraction);
}

}  // namespace vit
