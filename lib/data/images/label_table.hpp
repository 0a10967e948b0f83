// Labels that stand in a table, and not in the names of folders.
#pragma once

#include <optional>

#include "lib/data/images/folder_tree.hpp"

namespace vit {

using ImagesByClass = std::map<std::string, std::vector<std::string>>;

struct LabelTable {
  struct Row {
    Index line;
    std::string file;
    std::string label;
    std::string split;  // which tells equal names apart, if the table has such a column
  };

  // Nothing if it lacks a column of files or one of labels. Throws InputError if it is broken or ambiguous.
  static std::optional<LabelTable> read(const std::string& path);

  // Sorts a folder's images into classes. A row names one by its path or by the end of that, with or without its
  // ending. A row that names none is an error, unless `may_lack` says otherwise. Images without a label are left out.
  ImagesByClass label(const FolderTree& folder, bool may_lack, LeftOut& left_out) const;

  std::string path;
  std::vector<Row> rows;
};

}  // namespace vit
