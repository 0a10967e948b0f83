// Memory holds a frozen matrix only in the compute type, so a run stores the values that it began with, once.
#pragma once

#include "lib/comm/world.hpp"
#include "lib/parallel/context.hpp"

namespace vit {

// All ranks call this. It writes them to `folder`, in the format of a checkpoint.
void store_frozen_weights(const std::string& folder, const ReadShard& originals, const StageParameters& stages,
                          const Context& context, const World& world);

}  // namespace vit
