#pragma once

#include <string>
#include <vector>

#include "lib/checkpoint/manifest.hpp"

namespace vit {

// The folder `checkpoints`. A checkpoint is written under another name and then renamed, and it is renamed again before
// it is removed, so a folder called step-N is always whole. One rank makes all the changes.
class Shelf {
 public:
  explicit Shelf(const std::string& run_folder) : folder_(run_folder + "/checkpoints") {}

  const std::string& folder() const { return folder_; }
  std::string path(Index step) const;
  std::string partial_path(Index step) const { return path(step) + ".partial"; }

  std::vector<Index> steps() const;  // newest first

  // Throws InputError if the manifest or the config is damaged.
  Manifest read_manifest(Index step) const;

  // The parts must be on the disk. Only once the checkpoint is there too are those beyond the newest `keep` removed.
  void commit(const Manifest& manifest, const std::string& config, Index keep) const;

  // Removes what stopped writers left, and sets aside the checkpoints after `step`, which the run could not read.
  void tidy(Index step) const;

 private:
  std::string folder_;
};

}  // namespace vit
