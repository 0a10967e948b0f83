#pragma once

#include <vector>

#include "lib/engine/launch.hpp"

namespace vit {

// What follows the message of a read that has failed.
inline constexpr const char* kTryAgain = ". The checkpoint may be sound, so nothing has been changed; try again";

// All ranks call this, with the checkpoint directory's steps, newest first. It loads the first checkpoint that all of
// them can read, warns of the others, and returns its step. It throws InputError if there is none, or if a file cannot
// be read.
Index resume(const Config& config, const World& world, Launch& launch, const std::vector<Index>& steps);

}  // namespace vit
