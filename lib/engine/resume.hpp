// When a folder's run may be continued, and from where.
#pragma once

#include <string>
#include <vector>

#include "lib/engine/launch.hpp"

namespace vit {

// What every refusal to use a folder ends with.
inline constexpr const char* kHowToStartAnew =
    "Start a new run with --set output.dir=FOLDER, or replace this one with --overwrite";

// All ranks call this before the data is opened. If `output.dir` holds a run, the keys that this one has not been
// given, but would read from `model.init_from` or find in the data, take that run's values. So a run stays the same run
// when a newer version reads those files differently.
void follow_earlier_run(Config& config, const World& world);

// Throws InputError if `config` differs from the one in the file in a key that makes it another experiment.
// Returns the file's values for those keys, and for those that set the run's length.
Config require_same_run(const Config& config, const std::string& earlier_file);

// All ranks call this, with the checkpoint directory's steps, newest first. It loads the first checkpoint that all of
// them can read, warns of the others, and returns its step. It throws InputError if there is none, if it is another
// run's, or if a file cannot be read.
Index resume(const Config& config, const World& world, Launch& launch, const std::vector<Index>& steps,
             Index steps_per_epoch);

}  // namespace vit
