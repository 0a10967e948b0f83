#pragma once

#include <functional>
#include <map>
#include <vector>

#include "lib/config/training_config.hpp"
#include "lib/optim/orthogonaliser.hpp"

namespace vit {

// AdamW, SGD or Muon with clipping, as PyTorch computes them, on this rank's shards.
class Optimizer {
 public:
  Optimizer(Context& context, const OptimizerConfig& options, const TrainConfig& train);

  Index bytes() const { return storage_.bytes(); }

  // All that a step leaves for the next: "weight", the optimizer's own state, and "average" if an EMA is kept.
  // Checkpoints use these names. A frozen parameter has none of them, and Muon's has only some.
  static std::vector<std::string> slot_names(const OptimizerConfig& options, const TrainConfig& train,
                                             const Training& training = {});
  const std::vector<Slot>& slots() const { return slots_; }

  // Adds this rank's part of the squared gradient norm to the totals, so that each element counts once over all ranks.
  void measure_gradients();

  // Needs the totals summed over all ranks. It leaves the gradients zero.
  void step();

  // All ranks call this, between steps. While `work` runs, the model has the EMA for its weights, if one is kept.
  void with_ema(const std::function<void()>& work);

 private:
  using State = std::map<std::string, Tensor>;  // of a bucket, by slot

  void add_update(const Bucket& bucket, State& state, const OptimizerConfig& options, const TrainConfig& train);
  void set_weights(const Bucket& bucket, const Tensor& values);

  Context& context_;
  Storage storage_;
  std::vector<Op> momenta_;  // one for each of Muon's buckets
  Orthogonaliser orthogonaliser_;
  std::vector<Op> updates_;                             // one for each bucket that trains
  std::vector<std::pair<const Bucket*, Tensor>> emas_;  // likewise, or none without an EMA
  std::vector<Slot> slots_;
};

}  // namespace vit
