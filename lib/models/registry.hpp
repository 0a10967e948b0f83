#pragma once

#include <vector>

#include "lib/engine/job.hpp"

namespace vit {

// The first call gives `model.type` its values.
const std::vector<const Model*>& all_models();

const Model& model_of(const Config& config);  // the one that `model.type` names

// Gives the family's defaults to the keys that are still open. Throws InputError for a key of another family.
void complete_model(Config& config);

inline Job make_job(const Config& config, std::optional<int> ranks, Phase phase = Phase::training) {
  return {model_of(config), config, ranks, phase};
}

}  // namespace vit
