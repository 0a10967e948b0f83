// Checks a layout against one rank, on the user's own job and machines.
#pragma once

#include <string>
#include <vector>

#include "lib/engine/launch.hpp"

namespace vit {

struct Verdict {
  struct Difference {
    std::string name;  // of a parameter, or "loss" or "gradient norm"
    double error = 0;  // the worst over the steps and the replicas, relative; infinite for NaN
  };

  std::vector<Difference> differences;
  std::vector<std::string> drifted;  // parameters whose replicas do not agree to the bit
  double tolerance = 0;

  const Difference& worst() const;
  bool passed() const { return drifted.empty() && worst().error <= tolerance; }
};

// Trains for some steps. At each, rank 0 also computes the gradients alone from the same weights, so it needs room for
// the whole model. All ranks call this, and the verdict is rank 0's.
Verdict compare_with_one_rank(const Job& job, const World& world, Launch& launch, Index steps);

// The `verify` command. Throws RunError on all ranks if the layout fails.
void verify(const Job& job, const World& world, const Connect& connect);

}  // namespace vit
