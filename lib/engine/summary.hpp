// What both a run's start and `describe` say about a job.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/engine/worker.hpp"
#include "lib/mesh/topology.hpp"

namespace vit {

// The first rank of each pipeline stage, which has that stage's largest shards.
std::vector<Footprint> dry_run_stages(const Job& job);

enum class Counted : std::uint8_t { all, trained, active };  // the last are those that one token uses
Index count_parameters(const Job& job, Counted counted = Counted::all);
Index checkpoint_bytes(const Job& job);  // of its tensors, on disk

// The mesh, the model, the batch, and the memory of the fullest rank, a line each.
std::string summarise(const Job& job, const std::vector<Footprint>& stages, Detail detail);

// What to change, if tensor groups cross hosts.
std::optional<std::string> placement_advice(const Job& job, const Hosts& hosts);

}  // namespace vit
