// What a run has settled at its start. It is stored with each checkpoint, so resuming, `eval` and `export` need not
// work it out again from the folders that the run began from.
#pragma once

#include "lib/engine/job.hpp"

namespace vit {

struct RunRecord {
  Config config;
  std::optional<Checksum> listing;       // its checksum; a record that was migrated has none, nor the next two
  std::optional<Fingerprint> data;       // of the listing's files
  std::optional<Fingerprint> init_from;  // of its weights
  bool held_out = false;                 // these three are the listing's
  std::vector<std::string> classes;
  std::vector<std::string> skipped;
  HubFiles files;  // the model's text files, such as its tokenizer's. Only rank 0 has them

  // All but the config's values and the files, which are stored beside it.
  std::string to_json() const;

  // Throws InputError, naming `source`, if the text is damaged.
  static RunRecord from_json(Config config, const std::string& text, const std::string& source);
};

// The files that hold the weights of a model's folder, or that stand for those of a checkpoint.
std::vector<std::string> weight_files(const std::string& model);

// All ranks call this, and share the reading. A resumed run has an `earlier` record, and throws InputError unless its
// data is the same. It leaves `files` empty.
RunRecord make_record(const Job& job, const std::optional<RunRecord>& earlier, const World& world, Index threads);

// What every refusal to use a folder ends with.
inline constexpr const char* kHowToStartAnew =
    "Start a new run with --set output.dir=FOLDER, or replace this one with --overwrite";

// What follows the message of a read that has failed.
inline constexpr const char* kTryAgain = ". The checkpoint may be sound, so nothing has been changed; try again";

// The advice for a run that cannot continue although its weights are sound.
std::string how_to_keep_weights(const Config& config);

}  // namespace vit
