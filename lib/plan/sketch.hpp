// A quick estimate, for the search: it rehearses one block on one microbatch, and multiplies.
#pragma once

#include <optional>

#include "lib/model/block.hpp"
#include "lib/optim/optimizer.hpp"
#include "lib/plan/clock.hpp"
#include "lib/plan/space.hpp"

namespace vit {

struct Estimate {
  double seconds = 0;
  double bytes = 0;
};

// Throws std::length_error where no machine could hold the block.
class Sketch {
 public:
  // Of `config.parallel`, it reads only what the mesh and a tuning leave open.
  Sketch(const Config& config, const Mesh& mesh, const Machine& machine);

  // Tunings with the same number of microbatches should come together.
  Estimate estimate(const Tuning& tuning);

  Index calls() const { return clock_.calls(); }

 private:
  // One block's costs for one microbatch.
  struct Rehearsal {
    int microbatches = 0;
    double forward = 0;
    double backward = 0;
    double hiding = 0;  // the part of backward in which the links are free
    double recompute = 0;
    double gathering = 0;       // of weights that are kept, once a step
    double split_backward = 0;  // both halves, under zero_bubble
    double exchange = 0;        // with the next stage
    double stream_bytes = 0;
    double tape_bytes = 0;
    double stash_bytes = 0;
    double scratch_bytes = 0;
  };

  Rehearsal rehearse(int microbatches);
  double timed(const std::function<void()>& work);

  const Config& config_;
  const Mesh& mesh_;
  Placement placement_;
  Clock clock_;
  Context context_;
  Block block_;
  std::optional<Optimizer> optimizer_;
  double update_ = 0;         // the end of a step, besides `gradient_sums_`
  double gradient_sums_ = 0;  // those that backward can hide
  double kept_bytes_ = 0;     // a block's gathered weights, if they are kept
  Rehearsal last_;
};

}  // namespace vit
