#pragma once

#include <vector>

#include "lib/engine/job.hpp"

namespace vit {

// The families that families.def lists. The first call gives `model.type` its values.
const std::vector<const Model*>& all_models();

const Model& model_of(const Config& config);  // the one that `model.type` names

// Gives the family's defaults to the keys that are still open. Throws InputError for a key of another family.
void complete_model(Config& config);

inline Job make_job(const Config& config, std::optional<int> ranks, Use use = Use::training) {
  return {model_of(config), config, ranks, use};
}

}  // namespace vit
