// Which files `data.path` stands for, and which split each belongs to.
#pragma once

#include <string>
#include <vector>

namespace vit {

// Each list is in the order of the names' bytes. At least one has a file, and all files are text or none is.
struct SplitPaths {
  std::string folder;  // where a tokenizer would be
  std::vector<std::string> train;
  std::vector<std::string> test;  // empty if the end of `train` is to be held out

  bool is_text() const;
};

// `path` is a folder, a file, or Megatron's prefix. Throws InputError if it has no tokens or its splits are ambiguous.
SplitPaths find_token_files(const std::string& path);

// Whether a word of this name, such as `val`, marks a split to score.
bool names_a_test_split(const std::string& name);

}  // namespace vit
