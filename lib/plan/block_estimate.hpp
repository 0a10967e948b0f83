// A quick estimate of a layout, for the search. It dry-runs one block on one microbatch, and scales that up to the
// model.
#pragma once

#include <optional>

#include "lib/optim/optimizer.hpp"
#include "lib/plan/model_outline.hpp"
#include "lib/plan/simulated_backend.hpp"
#include "lib/plan/space.hpp"

namespace vit {

struct Estimate {
  double seconds = 0;  // of a step
  double bytes = 0;    // of the fullest rank
};

// Estimates the tunings of one mesh. It throws std::length_error if no machine could hold the block.
class BlockEstimator {
 public:
  // The schedule, the number of microbatches and `recompute` come from each tuning, and not from `config`.
  BlockEstimator(const Config& config, ModelOutline& model, const Mesh& mesh, const Machine& machine);

  // The last dry run is reused, so call this for all tunings with one number of microbatches before the next number.
  Estimate estimate(const Tuning& tuning);

  Index calls() const { return simulator_.calls(); }

 private:
  // What one block costs for one microbatch. Times are in seconds.
  struct BlockCosts {
    int microbatches = 0;
    double forward = 0;
    double backward = 0;
    double hiding = 0;  // the part of backward that is spent computing, and so can hide gradient reductions
    double recompute = 0;
    double gathering = 0;       // of the weights, which happens once a step if they are kept
    double split_backward = 0;  // both halves of backward, under zero_bubble
    double exchange = 0;        // sending the stream to another stage
    double stream_bytes = 0;
    double tape_bytes = 0;
    double stash_bytes = 0;
    double scratch_bytes = 0;
  };

  BlockCosts dry_run(int microbatches);
  double timed(const std::function<void()>& work);
  double step_seconds(const Tuning& tuning, const PipelineLoad& load) const;
  double peak_bytes(const Tuning& tuning, const PipelineLoad& load) const;

  const Config& config_;
  ModelOutline& model_;
  const Mesh& mesh_;
  Placement placement_;
  SimulatedBackend simulator_;
  Context context_;
  std::unique_ptr<Layer> block_;
  std::optional<Optimizer> optimizer_;
  double update_ = 0;              // the seconds of a block's optimizer step, and of reductions that nothing can hide
  double gradient_reduction_ = 0;  // the seconds of the reductions that overlap backward
  double kept_bytes_ = 0;          // a block's gathered weights, if they are kept
  double buffer_bytes_ = 0;        // what the rank needs once, however many blocks it has
  BlockCosts last_;
};

}  // namespace vit
