// The files that a folder holds, at any depth.
#pragma once

#include <string>
#include <vector>

#include "lib/data/split_name.hpp"

namespace vit {

// Paths are relative to the folder. A folder's own files come before its subfolders', and each in the order of the
// names' bytes, which is the same on every host.
struct FolderFiles {
  std::vector<std::string> images;  // also those in a format that no decoder reads, so that none is lost in silence
  std::vector<std::string> others;
};

// It leaves out hidden files and the folders in `skipped`. Throws InputError if a folder cannot be read.
FolderFiles list_folder(const std::string& root, const std::vector<std::string>& skipped = {});

std::string ending_of(const std::string& name);  // such as ".jpg", in lower case
bool has_image_ending(const std::string& name);

}  // namespace vit
