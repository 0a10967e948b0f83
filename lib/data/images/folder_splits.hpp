// Gives each image of a folder its split and its class, or refuses. docs/inputs.md has the rules.
#pragma once

#include "lib/config/config.hpp"

namespace vit {

struct ListedImage {
  std::string path;  // from `data.path`
  DataSplit split{};
  std::string label;        // empty if the image is ignored
  std::string source;       // the folder or the table that gives it
  bool is_missing = false;  // then the path is as a row has it, and the source is that row
};

// A folder that has the name of one of `classes` is never a mere extra level. Throws InputError.
std::vector<ListedImage> list_images(const DataConfig& data, std::set<std::string> classes);

}  // namespace vit
