#include "lib/data/images/folder_tree.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <set>

#include "lib/base/text.hpp"
#include "lib/base/units.hpp"
#include "lib/data/images/decoders.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

class TreeReader {
 public:
  TreeReader(fs::path root, LeftOut& left_out) : root_(std::move(root)), left_out_(left_out) {}

  // Links may lead in a circle, so none is followed to a folder above it. Within one class of a split, which lies two
  // levels down, no folder is entered twice.
  FolderTree read(const std::string& name, const std::string& path, int depth, std::set<fs::path>& seen,
                  const NameTest& enters = {}) {
    FolderTree tree{name, path};
    std::map<std::string, bool> entries;  // whether each is a folder
    for (const fs::directory_entry& entry : fs::directory_iterator(root_ / path)) {
      std::error_code unreadable;  // a broken link is reported if it is read
      entries[entry.path().filename()] = entry.is_directory(unreadable);
    }
    for (const auto& [entry, is_folder] : entries) {
      if (entry.starts_with('.') || is_among(entry, {"__MACOSX", "@eaDir", "lost+found"}))
        continue;  // @eaDir has thumbnails
      if (!is_folder) {
        add_file(tree, entry);
        continue;
      }
      if (enters && !enters(entry)) continue;
      std::set<fs::path> copy = depth < 2 ? seen : std::set<fs::path>{};
      std::set<fs::path>& below = depth < 2 ? copy : seen;
      if (!below.insert(fs::canonical(root_ / path / entry)).second) continue;
      FolderTree folder = read(entry, path + entry + "/", depth + 1, below);
      if (!folder.images.empty() || !folder.folders.empty()) tree.folders.push_back(std::move(folder));
    }
    return tree;
  }

 private:
  void add_file(FolderTree& tree, const std::string& name) {
    const std::string path = tree.path + name;
    const std::string ending = lower_case(fs::path(name).extension());
    if (is_among(ending, {".jpg", ".jpeg", ".jpe", ".jfif", ".png"})) return tree.images.push_back(path);
    if (is_among(ending,
                 {".avif", ".heic", ".heif", ".jxl", ".cr2", ".nef", ".arw", ".dng", ".jp2", ".tga", ".ico", ".psd"}))
      return left_out_.add(root_ / path, "in formats that are not read");
    if (is_among(ending, {".csv", ".tsv", ".jsonl"}) || name == "val_annotations.txt")
      return tree.tables.push_back(name);
    if (is_among(ending, {".txt", ".json", ".xml"})) return;  // which may lie beside every image
    if (!is_among(ending, {".bmp", ".gif", ".pbm", ".pgm", ".ppm", ".tif", ".tiff", ".webp"}) && !starts_as_image(path))
      return;
    tree.images.push_back(path);
  }

  bool starts_as_image(const std::string& path) const try {
    return fs::is_regular_file(root_ / path) && is_image(Extent::open(root_ / path).text({0, kSignatureBytes}));
  } catch (const InputError&) {
    return false;  // nothing says that it is one
  }

  fs::path root_;
  LeftOut& left_out_;
};

}  // namespace

std::vector<std::string> FolderTree::all_images() const {
  std::vector<std::string> all = images;
  for (const FolderTree& folder : folders) std::ranges::move(folder.all_images(), std::back_inserter(all));
  return all;
}

std::vector<std::string> LeftOut::warnings() const {
  std::vector<std::string> lines;
  lines.reserve(causes_.size());
  for (const auto& [cause, images] : causes_)
    lines.push_back(fmt::format("left out {} {}, such as {}", counted(std::ssize(images), "image"), cause,
                                printable(*images.begin())));
  return lines;
}

FolderTree read_folder_tree(const std::string& root, LeftOut& left_out, const NameTest& enters) try {
  std::set<fs::path> seen{fs::canonical(root)};
  return TreeReader(root, left_out).read("", "", 0, seen, enters);
} catch (const fs::filesystem_error& error) {
  throw InputError(error.path1().string() + ": cannot read: " + error.code().message());
}

}  // namespace vit
