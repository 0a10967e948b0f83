// Sorts the images of one split into classes, by their folders or by a table.
#pragma once

#include "lib/config/config.hpp"
#include "lib/data/images/label_table.hpp"

namespace vit {

bool has_word(const std::string& name, std::string_view word);  // as "Seg_Train" has "train"

struct LabelledSplit {
  ImagesByClass classes;
  std::string source;  // the folder or the table, for the log
};

class ClassFinder {
 public:
  ClassFinder(const Config& config, const std::vector<std::string>& known)
      : config_(config), known_(known.begin(), known.end()) {}

  // `parent` is null unless the folder is one of several splits, and `word` is then the split's, such as "train".
  LabelledSplit classes_in(const FolderTree& folder, const FolderTree* parent, const std::string& word);

  // The other splits are read as this one has been, and have its classes.
  void follow(const LabelledSplit& training);

  // Warns of the images in a folder that is not used.
  void leave_out(const FolderTree& folder, const std::string& cause);
  std::vector<std::string> warnings() const;

 private:
  enum class Labels : std::uint8_t { unknown, folders, tables };

  LabelledSplit by_folders(const FolderTree& folder, bool is_split);
  std::optional<LabelledSplit> by_table(const FolderTree& folder, const FolderTree* parent, const std::string& word,
                                        LeftOut& left_out);
  std::optional<LabelTable> read_table(const FolderTree& folder, const std::vector<std::string>& stems,
                                       std::string& headless) const;
  std::string full(const std::string& path) const;

  const Config& config_;
  std::set<std::string> known_;  // the names of classes, which are no extra level even if they stand alone
  Labels labels_ = Labels::unknown;
  LeftOut left_out_;
  std::set<std::string> warnings_;
};

}  // namespace vit
