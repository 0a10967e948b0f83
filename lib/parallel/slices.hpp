// Samples do not interact, so a microbatch is cut into slices that each run through the layers on their own. While one
// slice waits for its activations to travel, the next computes. Slices share each gathered weight and its gradient.
#pragma once

#include "lib/config/parallel_config.hpp"
#include "lib/mesh/topology.hpp"

namespace vit {

// How a job cuts its microbatches. All ranks have the same number of slices, of which some may be empty.
class SlicePlan {
 public:
  // `samples` are those of the largest microbatch, and each has `tokens`.
  SlicePlan(const ParallelConfig& parallel, const Mesh& mesh, Index samples, Index tokens, const Placement& placement);

  int count() const { return count_; }

  // The cuts are those of the largest microbatch, so that a smaller one never has a larger slice.
  Range samples(Range microbatch, int slice) const {
    const Range own = Range{0, units_}.share(count_, slice).scaled(unit_);
    return microbatch.overlap({microbatch.begin + own.begin, microbatch.begin + own.end});
  }

 private:
  Index unit_;   // samples that the tensor axes split evenly, so that slicing changes no rank's share
  Index units_;  // in the largest microbatch
  int count_;
};

}  // namespace vit
