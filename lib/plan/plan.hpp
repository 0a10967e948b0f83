// What users ask of the planner: `vit_train plan`, and `tp_mode: auto`.
#pragma once

#include <optional>
#include <string>

#include "lib/comm/world.hpp"
#include "lib/config/config.hpp"

namespace vit {

// The flags of `plan`. Those that are left out follow from the config and the machine.
struct PlanQuestion {
  std::optional<int> ranks;
  std::optional<int> ranks_per_host;
  std::optional<Index> train_samples;  // in an epoch
};

// The best layouts, as a table or as JSON. Keys of `parallel` that were given by --set stay fixed.
std::string plan_layouts(Config config, const PlanQuestion& question, bool json);

// Replaces `tp_mode: auto` by a mode and its grid. All ranks call this, and rank 0 chooses.
void choose_tensor_mode(Config& config, std::optional<int> ranks, const World& world);

}  // namespace vit
