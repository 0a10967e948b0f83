#pragma once

#include "lib/comm/world.hpp"
#include "lib/engine/job.hpp"

namespace vit {

enum class Outcome : std::uint8_t { done, stopped };

// Trains, evaluates and writes the model, continuing the run in `output.dir` if there is one, or with `overwrite`
// replacing it. All ranks call it. InputError and RunError reach all ranks together. Any other exception is one rank's
// alone.
Outcome train(const Job& job, const World& world, bool overwrite);

}  // namespace vit
