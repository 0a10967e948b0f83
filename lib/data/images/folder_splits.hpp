// Which images of a folder are trained on, which are scored, and what their classes are. docs/inputs.md has the rules.
#pragma once

#include "lib/config/config.hpp"
#include "lib/data/images/label_table.hpp"
#include "lib/data/listing.hpp"

namespace vit {

// Paths are relative to `data.path`.
struct FolderSplits {
  ImagesByClass train;
  ImagesByClass test;        // empty if a part of `train` is to be held out
  std::string train_source;  // in words for the log
  std::string test_source;
  std::vector<std::string> warnings;
};

// It has no image if the folder has none in classes. Throws InputError.
FolderSplits find_splits(const Config& config, const DataRequest& request);

// Moves `fraction` of each class from `train` to `test`. The choice depends on the files' names alone.
void hold_out(FolderSplits& splits, double fraction);

}  // namespace vit
