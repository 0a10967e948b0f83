#pragma once

#include "lib/comm/world.hpp"
#include "lib/engine/run_record.hpp"

namespace vit {

enum class Outcome : std::uint8_t { done, stopped, stopped_with_new_steps };

// Trains, evaluates and writes the model, continuing the `earlier` run in `output.dir`, or with `overwrite`
// replacing what is there. All ranks call it. InputError and RunError reach all ranks together. Any other exception is
// one rank's alone.
Outcome train(const Job& job, const std::optional<RunRecord>& earlier, const World& world, bool overwrite);

}  // namespace vit
