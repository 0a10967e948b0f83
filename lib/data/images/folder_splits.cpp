#include "lib/data/images/folder_splits.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "lib/base/error.hpp"
#include "lib/base/text.hpp"
#include "lib/data/images/folder_files.hpp"
#include "lib/data/images/folder_tables.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;
using Images = std::vector<FolderImage>;
using NameSet = std::set<std::string>;

[[noreturn]] void refuse(const DataConfig& data, const std::string& path, const std::string& cause) {
  throw InputError(fmt::format("{}: {}. data.skipped_images leaves out images and folders",
                               (fs::path(data.path) / path).string(), cause));
}

// The name of the folder in `parent` that holds `path`, or an empty one. A folder's path ends in a slash.
std::string folder_in(const std::string& parent, const std::string& path) {
  const std::size_t end = path.find('/', parent.size());
  return path.starts_with(parent) && end < path.size() ? path.substr(parent.size(), end - parent.size()) : "";
}

NameSet folders_in(const std::string& parent, const Images& images) {
  NameSet names;
  for (const FolderImage& image : images) names.insert(folder_in(parent, image.path));
  names.erase("");
  return names;
}

// Goes down while one folder holds all the others, unless that is a class, or a split that holds no splits.
std::string past_lone_folders(const std::string& folder, const Images& images, const NameSet& classes, bool is_top) {
  const NameSet names = folders_in(folder, images);
  if (names.size() != 1 || classes.contains(*names.begin())) return folder;
  const std::string inner = folder + *names.begin() + "/";
  std::set<std::optional<DataSplit>> kinds;
  for (const std::string& name : folders_in(inner, images)) kinds.insert(split_named(name));
  const bool is_split = is_top && split_named(*names.begin()) && kinds.size() - kinds.count(std::nullopt) < 2;
  return kinds.empty() || is_split ? folder : past_lone_folders(inner, images, classes, is_top);
}

// They may not be, since a class may be called "train" or "test tube".
bool are_folders_splits(const std::string& root, const Images& images) {
  const auto any = [&](const auto& test) { return std::ranges::any_of(images, test); };
  if (any([](const FolderImage& image) { return image.label.has_value(); }))
    return !any(
        [&](const FolderImage& image) { return image.folder_split && image.label == folder_in(root, image.path); });
  return std::ranges::all_of(folders_in(root, images),
                             [](const auto& name) { return split_named(name).has_value(); }) ||
         any([&](const FolderImage& image) {
           const std::string name = folder_in(root, image.path);
           return is_among(lower_case(name), {"val", "test"}) ||
                  (image.folder_split && !folder_in(root + name + "/", image.path).empty());
         });
}

// Below a top folder, as in cat/test/, a split's folder does what a table would. Its own folders may be classes too.
void split_by_inner_folder(FolderImage& image, const std::string& root, const DataConfig& data) {
  std::string folder = root + folder_in(root, image.path) + "/";
  for (std::string name; !image.split() && !(name = folder_in(folder, image.path)).empty();) {
    folder += name + "/";
    if (split_named(name) <= DataSplit::train || name == image.label) continue;
    if (!SplitName(name).is_plain() || (!image.label && !folder_in(folder, image.path).empty()))
      refuse(data, folder, "this may be a split. Arrange the images as SPLIT/CLASS/IMAGE, or give a table with splits");
    image.table_split = split_named(name);
  }
}

// For the images of one split's folder, or those outside all. Either tables label them, or their folders do.
void label(Images& images, std::string folder, const DataConfig& data, const NameSet& classes, bool follows_labels) {
  if (const NameSet names = folders_in(folder, images); images[0].folder_split) {
    folder += *names.begin() + "/";
    if (names.size() > 1) refuse(data, folder, "this and " + printable(*names.rbegin()) + " are named as one split");
  }
  folder = past_lone_folders(folder, images, classes, false);
  const NameSet names = folders_in(folder, images);
  const bool is_blind = images[0].folder_split == DataSplit::test && names.size() == 1 && follows_labels &&
                        !classes.contains(*names.begin());  // as a competition's test/unknown/ is
  const auto listed = std::ranges::find_if(images, [](const FolderImage& image) { return image.label.has_value(); });
  for (FolderImage& image : images) {
    if (listed != images.end() && !image.label && !data.label_tables)
      refuse(data, image.path,
             printable(listed->table) +
                 " has no row for this image. Tables that are listed in data.label_tables need none");
    if (listed == images.end() && !is_blind) image.label = folder_in(folder, image.path);
    if (image.table.empty()) image.table = folder.empty() ? "./" : folder;
  }
}

}  // namespace

std::vector<ListedImage> list_images(const DataConfig& data, NameSet classes) {
  const FolderFiles files = list_folder(data.path, data.skipped_images);
  Images all;
  for (const std::string& path : files.images) all.push_back({path});
  const std::string root = past_lone_folders("", all, classes, true);
  for (FolderImage& image : all) image.folder_split = split_named(folder_in(root, image.path));
  const Images missing = all.empty() ? Images{} : apply_tables(data, root, files.others, all);
  const std::set<fs::path> skipped(data.skipped_images.begin(), data.skipped_images.end());
  std::erase_if(all, [&](const FolderImage& image) { return skipped.contains(image.path); });

  const bool has_splits = are_folders_splits(root, all);
  const bool has_train = has_splits && std::ranges::count(all, DataSplit::train, &FolderImage::folder_split) > 0;
  std::map<std::optional<DataSplit>, Images> by_folder;
  std::set<std::optional<DataSplit>> splits{std::nullopt};
  for (FolderImage& image : all) {
    if (!has_splits) image.folder_split.reset();
    if (!has_train) split_by_inner_folder(image, root, data);
    splits.insert(image.split());
    by_folder[image.folder_split].push_back(image);
  }
  std::vector<ListedImage> listed;
  Images strays;
  for (auto& [folder_split, images] : by_folder) {
    label(images, root, data, classes, !listed.empty());
    for (const FolderImage& image : images) {
      const bool is_stray = !image.split() && splits.contains(DataSplit::train) && !image.label.value_or("").empty();
      if (is_stray) strays.push_back(image);
      listed.push_back({image.path, image.split().value_or(DataSplit::train), is_stray ? "" : image.label.value_or(""),
                        image.table});
      classes.insert(listed.back().label);
    }
  }
  // Beside two splits, a folder such as pred/ or plots/ is ignored. One that holds classes is ambiguous.
  for (const FolderImage& image : data.label_tables ? Images{} : strays) {
    const auto is_class = [&](const std::string& name) { return classes.contains(name); };
    if (splits.size() < 3 || std::ranges::any_of(fs::path(image.path) / image.label.value_or(""), is_class))
      refuse(data, image.path, "this image is in no split");
  }
  for (const FolderImage& row : missing)
    listed.push_back({row.path, row.split().value_or(DataSplit::train), row.label.value_or("?"), row.table, true});
  return listed;
}

}  // namespace vit
