// What `describe` prints: the mesh, the schedule, and each rank's shards and memory.
#pragma once

#include <optional>
#include <ostream>

#include "lib/engine/job.hpp"

namespace vit {

void describe_as_table(const Job& job, std::optional<int> ranks_per_host, std::ostream& out);
void describe_as_json(const Job& job, std::optional<int> ranks_per_host, std::ostream& out);

}  // namespace vit
