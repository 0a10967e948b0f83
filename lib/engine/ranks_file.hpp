#pragma once

#include "lib/engine/launch.hpp"

namespace vit {

// Writes ranks.json, which holds what config.yaml cannot: the mesh that the ranks formed, and each one's memory and
// traffic. All ranks call this.
void write_ranks_file(const Job& job, const World& world, const Launch& launch, Index last_step);

}  // namespace vit
