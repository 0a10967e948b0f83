// Reads a table or a list that gives images their labels or splits.
#pragma once

#include <functional>

#include "lib/config/config.hpp"

namespace vit {

bool has_word(const std::string& name, std::initializer_list<std::string_view> words);  // as "Seg_Train" has "train"
std::optional<DataSplit> split_named(const std::string& name);  // nothing if it has the words of several

struct TableRow {
  Index line;
  std::string file;
  std::optional<std::string> label;  // empty if the image has none, and nothing if the table gives only splits
  std::optional<DataSplit> split;    // that a column gives
};

// There are no rows if the table is not about images. Throws InputError if it is broken or ambiguous.
std::vector<TableRow> read_label_table(const std::string& path, const std::optional<std::string>& label_column,
                                       const std::function<bool(const std::string&)>& names_image);

}  // namespace vit
