// Reads a table or a list that gives images their labels or splits.
#pragma once

#include <functional>

#include "lib/data/split_name.hpp"

namespace vit {

// By a file's name.
bool is_read_as_table(const std::string& name);
bool may_be_table(const std::string& name);      // also in a form that is not read, such as a spreadsheet's
bool must_name_images(const std::string& name);  // as "val.txt" must, and "train_log.csv" need not
bool is_named_as_table(const std::string& name);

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
