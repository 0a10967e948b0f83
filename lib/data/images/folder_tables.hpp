// Finds the tables in a folder of images, and the image that each of their rows means.
#pragma once

#include "lib/data/images/label_table.hpp"

namespace vit {

struct FolderImage {
  std::string path;                       // from `data.path`
  std::optional<DataSplit> folder_split;  // whose word its top folder has
  std::optional<DataSplit> table_split;
  std::optional<std::string> label;  // that a table gives; empty if that says it has none
  std::string table;                 // the last that names it

  std::optional<DataSplit> split() const { return table_split ? table_split : folder_split; }
};

// `root` is the folder that holds the splits or the classes. It returns the rows that `data.skip_broken_images` lets
// name a missing image, each with its place as the `table`. Throws InputError.
std::vector<FolderImage> apply_tables(const DataConfig& data, const std::string& root,
                                      const std::vector<std::string>& other_files, std::vector<FolderImage>& images);

}  // namespace vit
