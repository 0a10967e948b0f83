#include "lib/data/images/folder_tables.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <set>
#include <span>
#include <unordered_map>

#include "lib/base/error.hpp"
#include "lib/base/text.hpp"
#include "lib/base/unicode.hpp"
#include "lib/config/run_files.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;
using Candidates = std::vector<FolderImage*>;

std::string folder_of(const std::string& path) { return path.substr(0, path.rfind('/') + 1); }
std::size_t after_slash(const std::string& path, std::size_t at) {
  return std::min(path.find('/', at), path.size()) + 1;
}

class Tables {
 public:
  Tables(const DataConfig& data, std::vector<FolderImage>& images) : data_(data), images_(images) {
    for (const FolderImage& image : images) {
      for (std::size_t end = 0; end < image.path.size(); end = after_slash(image.path, end))
        filled_.insert(image.path.substr(0, end));
    }
  }

  std::vector<std::string> among(const std::vector<std::string>& files, const std::string& root) {
    std::vector<std::string> tables;
    std::map<std::string, std::string> unread;  // by their names without endings
    const auto stem = [](const std::string& path) { return path.substr(0, path.find('.', folder_of(path).size())); };
    for (const fs::path path : files) {
      const std::string name = path.filename();
      const bool is_high = root.starts_with(folder_of(path)) || split_named(path.parent_path().filename());
      if (!may_be_table(name) || name == kRecordFile) continue;
      if (!is_named_as_table(name) && !split_named(name) && !is_high && filled_.contains(folder_of(path))) continue;
      const bool is_on_one_image = name.find_first_of("0123456789") < name.size() && !named(path.stem()).empty();
      if (is_on_one_image || has_word(name, {"submission", "predictions", "metrics", "readme", "license"})) continue;
      is_read_as_table(name) ? tables.push_back(path) : void(unread[stem(path)] = path);
    }
    for (const std::string& table : tables) unread.erase(stem(table));  // a copy in another form
    for (const auto& other : unread) tables.push_back(other.second);
    return tables;
  }

  void apply(const std::string& table, std::vector<FolderImage>& missing) {
    const std::string folder = folder_of(table);
    const std::string name = fs::path(table).filename();
    std::vector<TableRow> rows = read_label_table(fs::path(data_.path) / table, data_.label_column,
                                                  [&](const std::string& cell) { return !named(cell).empty(); });
    bool lacks_images = !rows.empty() || data_.label_tables ||
                        (is_read_as_table(name) ? must_name_images(name) : is_named_as_table(name) && !has_any_);
    for (TableRow& row : rows) {
      const std::string place = fmt::format("{}:{}", table, row.line);
      const auto fail = [&](const std::string& cause) {
        refuse(place, fmt::format(R"("{}" {})", printable(row.file), printable(cause)));
      };
      const bool is_explicit = row.split || data_.label_tables;
      if (!row.split) row.split = split_named(name);
      if (!row.split && !filled_.contains(folder)) row.split = split_named(fs::path(folder).parent_path().filename());
      const Candidates found = meant_by(row, folder);
      if (found.empty() && !data_.skip_broken_images)
        fail("is not there; data.skip_broken_images leaves such rows out");
      if (found.empty())
        missing.push_back({row.file, split_named(folder + folder_of(row.file)), row.split, row.label, place});
      if (found.empty()) continue;
      if (!row.label && !row.split && has_word(name, {"metadata", "labels"})) fail("has neither a label nor a split");
      FolderImage& image = *found.at(0);
      if (found.size() > 1) fail("may be " + image.path + " or " + found[1]->path);
      if (row.label && image.label && row.label != image.label) fail("has another label in " + image.table);
      if (row.split && image.table_split && row.split != image.table_split) fail("has another split in " + image.table);
      if (row.split == DataSplit::train && image.folder_split > DataSplit::train && !is_explicit)
        fail("lies in the folder of a split to score, and would be trained on");
      if (row.label) image.label = row.label;
      if (row.split) image.table_split = row.split;
      image.table = table;
      lacks_images = false;
      has_any_ = true;
    }
    if (lacks_images) refuse(table, "this table names no image of the folder");
  }

 private:
  [[noreturn]] void refuse(const std::string& place, const std::string& cause) const {
    throw InputError(fmt::format("{}: {}. To choose the tables yourself, list them in data.label_tables",
                                 (fs::path(data_.path) / place).string(), cause));
  }

  // The images whose paths end in this, with or without their endings.
  const Candidates& named(const std::string& name) {
    for (FolderImage& image : std::span(images_).first(by_name_.empty() ? images_.size() : 0)) {
      for (const std::string& path :
           std::set{composed(image.path), composed(fs::path(image.path).replace_extension())}) {
        for (std::size_t start = 0; start < path.size(); start = after_slash(path, start))
          by_name_[path.substr(start)].push_back(&image);
      }
    }
    return by_name_[name];
  }

  // A table names the images of its own folder, if that has any. A path from another machine must end in the whole path
  // from that folder, or from the row's split. Of several images, the row's split and label may tell one apart.
  Candidates meant_by(const TableRow& row, const std::string& folder) {
    Candidates found;
    for (std::size_t start = 0; found.empty() && start < row.file.size(); start = after_slash(row.file, start)) {
      const std::string name = row.file.substr(start);
      const auto before = [&](const FolderImage* image) {
        fs::path path = image->path;
        for (auto levels = std::ranges::count(name, '/'); levels >= 0; --levels) path = path.parent_path();
        return path;
      };
      std::ranges::copy_if(named(name), std::back_inserter(found), [&](const FolderImage* image) {
        const bool is_whole = folder.starts_with((before(image) / "").string()) ||
                              (row.split && split_named(before(image).filename()) == row.split);
        return (image->path.starts_with(folder) || !filled_.contains(folder)) && (start == 0 || is_whole);
      });
      const auto prefer = [&](const auto& test) {
        if (found.size() > 1 && std::ranges::any_of(found, test)) std::erase_if(found, std::not_fn(test));
      };
      prefer([&](const FolderImage* image) { return before(image) / "" == folder; });
      prefer([&](const FolderImage* image) { return image->folder_split == row.split; });
      prefer([&](const FolderImage* image) { return before(image).filename().string() == row.label; });
    }
    return found;
  }

  const DataConfig& data_;
  std::vector<FolderImage>& images_;
  std::set<std::string> filled_;  // the folders with an image at any depth
  std::unordered_map<std::string, Candidates> by_name_;
  bool has_any_ = false;  // whether a table has named an image
};

}  // namespace

std::vector<FolderImage> apply_tables(const DataConfig& data, const std::string& root,
                                      const std::vector<std::string>& other_files, std::vector<FolderImage>& images) {
  Tables tables(data, images);
  std::vector<FolderImage> missing;
  for (const auto& table : data.label_tables ? *data.label_tables : tables.among(other_files, root))
    tables.apply(table, missing);
  return missing;
}

}  // namespace vit
