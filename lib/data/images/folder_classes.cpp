#include "lib/data/images/folder_classes.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "lib/base/error.hpp"
#include "lib/base/text.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

// Whether a table only repeats what the folders say, under whatever names.
bool groups_alike(const ImagesByClass& table, const FolderTree& folder) {
  std::set<std::string> folders;
  for (const auto& [label, images] : table) {
    const std::string own = images.front().substr(0, images.front().find('/', folder.path.size()) + 1);
    const auto is_inside = [&](const std::string& image) { return image.starts_with(own); };
    if (own.empty() || !folders.insert(own).second || !std::ranges::all_of(images, is_inside)) return false;
  }
  return true;
}

}  // namespace

bool has_word(const std::string& name, std::string_view word) {
  std::string words = " " + lower_case(name) + " ";
  std::ranges::replace_if(
      words, [](char letter) { return letter < 'a' || letter > 'z'; }, ' ');
  return words.find(fmt::format(" {} ", word)) != std::string::npos;
}

// Several folders are the classes, unless a sound table groups the images in another way.
LabelledSplit ClassFinder::classes_in(const FolderTree& folder, const FolderTree* parent, const std::string& word) {
  const bool may_be_classes = folder.folders.size() > 1 && labels_ != Labels::tables;
  if (may_be_classes && labels_ == Labels::folders) return by_folders(folder, parent != nullptr);
  try {
    LeftOut left_out;
    const std::optional<LabelledSplit> split = by_table(folder, parent, word, left_out);
    if (split && !(may_be_classes && groups_alike(split->classes, folder))) {
      left_out_.add(left_out);
      return *split;
    }
  } catch (const IoError&) {
    throw;
  } catch (const InputError& error) {
    if (!may_be_classes) throw;
    warnings_.insert(fmt::format("{}. So that table is not used, and the folders are the classes", error.what()));
  }
  return by_folders(folder, parent != nullptr);
}

void ClassFinder::follow(const LabelledSplit& training) {
  for (const auto& [name, images] : training.classes) known_.insert(name);
  if (!training.classes.empty()) labels_ = training.source.ends_with('/') ? Labels::folders : Labels::tables;
}

LabelledSplit ClassFinder::by_folders(const FolderTree& folder, bool is_split) {
  const std::vector<FolderTree>& inner = folder.folders;
  LabelledSplit split{{}, folder.path.empty() ? "./" : folder.path};
  if (inner.size() == 1 && !known_.contains(inner[0].name)) split = classes_in(inner[0], nullptr, "");
  if (split.classes.empty()) {
    split.source = folder.path.empty() ? "./" : folder.path;
    for (const FolderTree& one : inner) split.classes[one.name] = one.all_images();
  }
  if (inner.empty() && !is_split) return split;
  for (const std::string& image : folder.images) left_out_.add(full(image), "outside the classes' folders");
  return split;
}

// The folder's own table, or one beside it that has its name, or its part of one that serves all splits.
std::optional<LabelledSplit> ClassFinder::by_table(const FolderTree& folder, const FolderTree* parent,
                                                   const std::string& word, LeftOut& left_out) {
  std::string headless;
  std::vector<std::string> stems{"metadata", "labels", "val_annotations"};
  if (parent == nullptr) stems.insert(stems.end(), {"train", "train_labels"});
  const FolderTree* covered = &folder;
  std::optional<LabelTable> table = read_table(folder, stems, headless);
  if (!table && parent != nullptr) {
    std::string elsewhere;
    table = read_table(*parent, {lower_case(folder.name), word, word + "_labels", word + "labels"}, elsewhere);
    if (!table) covered = parent;
    if (!table) table = read_table(*parent, stems, elsewhere);
  }
  if (!table && !headless.empty() && folder.folders.size() < 2) {
    const std::string problem = headless + ": this table has no header with the columns file_name and label";
    if (parent == nullptr || word.starts_with("train")) throw InputError(problem);
    warnings_.insert(problem + ", so it is not used");  // a split to score may lack labels, as a competition's does
  }
  if (!table) return std::nullopt;

  LabelledSplit split{table->label(*covered, config_.data.skip_broken_images, left_out),
                      fs::path(table->path).lexically_relative(config_.data.path)};
  for (auto& [name, images] : split.classes)
    std::erase_if(images, [&](const std::string& image) { return !image.starts_with(folder.path); });
  std::erase_if(split.classes, [](const auto& one) { return one.second.empty(); });
  if (covered != &folder) split.source += " for " + folder.name;
  return split.classes.empty() ? std::nullopt : std::optional(split);
}

std::optional<LabelTable> ClassFinder::read_table(const FolderTree& folder, const std::vector<std::string>& stems,
                                                  std::string& headless) const {
  for (const std::string& stem : stems) {
    for (const std::string& name : folder.tables) {
      if (lower_case(fs::path(name).stem()) != stem) continue;
      if (std::optional<LabelTable> table = LabelTable::read(full(folder.path + name))) return table;
      headless = full(folder.path + name);
    }
  }
  return std::nullopt;
}

void ClassFinder::leave_out(const FolderTree& folder, const std::string& cause) {
  for (const std::string& image : folder.all_images()) left_out_.add(full(image), cause);
}

std::vector<std::string> ClassFinder::warnings() const {
  std::vector<std::string> lines = left_out_.warnings();
  lines.insert(lines.end(), warnings_.begin(), warnings_.end());
  return lines;
}

std::string ClassFinder::full(const std::string& path) const { return fs::path(config_.data.path) / path; }

}  // namespace vit
