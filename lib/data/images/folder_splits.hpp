// Gives each image of a folder its split and its class, or refuses. docs/inputs.md has the rules.
#pragma once

#include "lib/config/config.hpp"

namespace vit {

struct ListedImage {
  std::string path;  // from `data.path`
  DataSplit split{};
  std::string label;   // empty if the image is ignored
  std::string source;  // the folder or the table that gives it
};

// A folder that has the name of one of `classes` is never a mere extra level. Throws InputError.
std::vector<ListedImage> list_images(const DataConfig& data, std::set<std::string> classes);

}  // namespace vit
