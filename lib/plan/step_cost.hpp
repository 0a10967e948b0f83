// The cost of a job's step, from a dry run of each pipeline stage on a SimulatedBackend.
#pragma once

#include "lib/engine/worker.hpp"
#include "lib/plan/simulated_backend.hpp"

namespace vit {

struct StepCost {
  double seconds = 0;

  // These describe the stage that is least idle.
  Spent spent;
  double idle = 0;

  // These describe the rank with the most memory.
  Footprint footprint;
  Index other_bytes = 0;  // on a CPU: the backend's workspaces, and what saving needs

  Index sent = 0;          // by the rank that sends most, as a run's `comm_bytes` counts it
  Index calls = 0;         // the simulated operations that it took to find this cost
  bool all_ranks = false;  // if it is false, some rank may send and hold more

  Index peak_bytes() const { return footprint.memory() + other_bytes; }
};

// Throws std::length_error if no machine could hold the step.
StepCost step_cost(const Job& unplaced, const Machine& machine);

// `step_cost` looks only at each stage's first rank, which has the largest shards. This slower function looks at the
// others too: it sets `sent`, and finds any rank whose buffers make it fuller. It subtracts its simulated operations
// from `budget`, and once that is spent it looks only at those first ranks.
StepCost over_all_ranks(StepCost cost, const Job& unplaced, const Machine& machine, Index& budget);

// Building a block takes the planner as long as this many operations on a SimulatedBackend.
inline constexpr Index kBlockSetUp = 600;

}  // namespace vit
