// The images that a folder holds, at any depth.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "kernels/range.hpp"

namespace vit {

// Paths are relative to the root. All is in the order of the names' bytes, which is the same on every host.
struct FolderTree {
  std::string name;
  std::string path;  // with a slash at its end, unless it is the root
  std::vector<std::string> images;
  std::vector<std::string> tables;  // the names of the files that may hold labels
  std::vector<FolderTree> folders;  // those with an image somewhere in them

  std::vector<std::string> all_images() const;  // a folder's own come first
};

// Counts the images that are not used, for one warning on each cause.
class LeftOut {
 public:
  void add(const std::string& path, const std::string& cause) { causes_[cause].insert(path); }
  void add(const LeftOut& more) {
    for (const auto& [cause, paths] : more.causes_) causes_[cause].insert(paths.begin(), paths.end());
  }
  std::vector<std::string> warnings() const;

 private:
  std::map<std::string, std::set<std::string>> causes_;
};

// Throws InputError if a folder cannot be read. Of the root's own folders, it
// enters only those that `enters` accepts, if that is given.
using NameTest = std::function<bool(const std::string&)>;
FolderTree read_folder_tree(const std::string& root, LeftOut& left_out, const NameTest& enters = {});

}  // namespace vit
