#pragma once

#include "lib/engine/job.hpp"

namespace vit {

// What each parameter starts from: the job's source, its adapter, or else a random draw. The result refers to the job.
FirstWeights open_first_weights(const Job& job);

}  // namespace vit
