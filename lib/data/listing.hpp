// What a job's data is. One resolver for each kind of data decides that once, or refuses.
#pragma once

#include <map>
#include <memory>

#include "lib/config/config.hpp"
#include "lib/data/file_set.hpp"
#include "lib/data/loader.hpp"

namespace vit {

using FileTexts = std::map<std::string, std::string>;  // by name

// The model that a job starts from.
struct StoredModel {
  std::string folder;                // a Hugging Face folder or a checkpoint; empty for a new model
  std::vector<std::string> classes;  // the names of its labels, if they have any
  std::optional<StoredAdapter> adapter;
};

struct DataRequest {
  Phase phase = Phase::training;
  StoredModel model;    // which the data must fit. For a resumed run it is a checkpoint, which only rank 0 may read
  bool is_own = false;  // the model's run has trained on this data, so it is split as that run split it
  std::vector<std::string> skipped;  // if so, the broken files that the run has left out
};

struct Listing {
  // Of every split, in an order that does not depend on the request. It is null if `checksum` covers the content.
  std::shared_ptr<const FileSet> files;
  Checksum checksum = 0;                  // of what the files' bytes do not say, such as each sample's split and label
  DataSplit scored = DataSplit::test;     // what an evaluation reads
  bool held_out = false;                  // whether `data.val_fraction` has cut that from the training data
  std::vector<std::string> scored_files;  // those of `files` that are scored whole

  std::vector<std::string> classes;  // the names of the model's labels from now on, if they have any
  FileTexts tokenizer;               // for the exported model
  std::vector<std::string> skipped;  // broken files that are left out
  std::vector<Setting> sizes;        // the keys that follow from the data, such as `model.num_labels`

  std::string summary;  // for the start-up lines
  std::vector<std::string> warnings;
};

// The config of a job that reads this data.
inline Config with_listing(Config config, const Listing& listing) {
  config.warnings.insert(config.warnings.end(), listing.warnings.begin(), listing.warnings.end());
  return with_settings(std::move(config), listing.sizes);
}

}  // namespace vit
