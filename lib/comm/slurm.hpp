#pragma once

#include "lib/comm/world.hpp"

namespace vit {

// Throws InputError if SLURM has started, or set aside, another number of tasks than the world has ranks.
void require_slurm_agrees(const World& world);

// Whether this is one of several tasks that MPI has not joined, and not the first. They would all report one error.
bool is_stray_task(const World& world);

}  // namespace vit
