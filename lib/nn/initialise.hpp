#pragma once

#include "lib/parallel/parameters.hpp"

namespace vit {

// Draws each weight from its global position, so that every layout starts from the same model.
std::vector<float> initial_values(const Parameter& parameter, std::uint64_t seed);

}  // namespace vit
