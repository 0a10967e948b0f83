// What the name of a folder, a file or a column says of splits.
#pragma once

#include <algorithm>
#include <optional>
#include <set>
#include <string>

#include "lib/config/config.hpp"

namespace vit {

// A word is a run of letters, which a capital may end. Known words may also be joined. So "web_train_01", "TrainImages"
// and "trainset" name a split, and "constraints" does not.
struct SplitName {
  explicit SplitName(const std::string& name);

  std::optional<DataSplit> split() const { return splits.size() == 1 ? std::optional(*splits.begin()) : std::nullopt; }
  bool is_plain() const { return split() && other_words.empty(); }

  std::set<DataSplit> splits;
  std::string other_words;  // each with a space after it. Those such as "set" and "txt" say nothing, and are left out
};

inline std::optional<DataSplit> split_named(const std::string& name) { return SplitName(name).split(); }

// The outermost part of a path that names any split, or else its last part.
std::string part_naming_split(const std::string& path);

bool has_word(const std::string& name, std::initializer_list<std::string_view> words);  // as "Seg_Train" has "train"

inline bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

}  // namespace vit
