// Finds good layouts. A best-first search walks the meshes with a BlockEstimator, and then the most promising layouts
// get a full dry run, which gives their step cost.
#pragma once

#include <optional>
#include <vector>

#include "lib/plan/space.hpp"
#include "lib/plan/step_cost.hpp"

namespace vit {

struct Candidate {
  Config config;
  StepCost cost;
};

struct Found {
  std::vector<Candidate> layouts;    // those that fit, fastest first, with the best of each kind among them
  std::optional<Candidate> leanest;  // the one with the least memory, if none fits and the fixed keys allow any
};

// A `first_fit` search is shorter, and stops at the first layout that fits. It finds nothing that the full one would
// miss.
enum class Goal : std::uint8_t { fastest, first_fit };

// The keys in `fixed` keep their values from `config`. Effort is counted in simulated operations and not in time, so
// the answer is always the same.
Found search(const Config& config, int ranks, const LayoutKeys& fixed, const Machine& machine,
             Goal goal = Goal::fastest);

}  // namespace vit
