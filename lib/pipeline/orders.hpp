#pragma once

#include "lib/pipeline/schedule.hpp"

namespace vit {

// The order in which a stage runs its tasks. It is all that one schedule has different from another.
using Move = std::vector<StageTask>;  // tasks with no exchange between them
using Order = std::vector<Move>;

Order forward_order(const PipelineShape& shape);
Order training_order(PipelineKind kind, const PipelineShape& shape, int stage);

}  // namespace vit
