#pragma once

#include <string>
#include <vector>

#include "lib/checkpoint/manifest.hpp"
#include "lib/comm/world.hpp"

namespace vit {

inline constexpr Index kLargestText = Index{256} << 20U;  // of the files that describe a checkpoint

bool is_checkpoint(const std::string& folder);

// Throws InputError if the checkpoint's manifest, or a text file that it lists, is damaged.
Manifest read_manifest(const std::string& checkpoint);

// With hard links, or else with copies.
void link_folder(const std::string& from, const std::string& to);

// The folder `checkpoints`. A checkpoint is written under another name and then renamed, and it is renamed again before
// it is removed, so a folder called step-N is always whole. One rank makes all the changes.
class CheckpointDirectory {
 public:
  explicit CheckpointDirectory(const std::string& run_folder) : folder_(run_folder + "/checkpoints") {}

  const std::string& folder() const { return folder_; }
  std::string path(Index step) const;
  std::string partial_path(Index step) const { return path(step) + ".partial"; }

  std::string frozen_path() const { return folder_ + "/frozen"; }  // which each new checkpoint links to, if it exists
  std::vector<Index> steps() const;                                // newest first

  // As the function above, and it checks the step.
  Manifest read_manifest(Index step) const;

  // All ranks call this. It throws InputError unless each can write a file in the folder that rank 0 then sees.
  void require_shared(const World& world) const;

  // Throws unless this rank sees every part whole. Only once the checkpoint is on the disk are those beyond the newest
  // `keep` removed. `texts` are its config and the other files that describe its model, by name.
  void commit(const Manifest& manifest, const std::map<std::string, std::string>& texts, Index keep) const;

  // Removes what stopped writers left, and sets aside the checkpoints after `step`, which the run could not read.
  void tidy(Index step) const;

  // Removes every checkpoint.
  void clear() const;

 private:
  void keep_newest(Index count) const;

  std::string folder_;
};

}  // namespace vit
