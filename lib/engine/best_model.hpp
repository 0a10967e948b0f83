#pragma once

#include "lib/comm/world.hpp"
#include "lib/engine/records.hpp"

namespace vit {

// The best score so far by `train.metric_for_best_model`. The best model's folder records it, so a resumed run knows
// it. All ranks make the same calls, and rank 0 decides.
class BestModel {
 public:
  // A run that is not `resumed` starts without one. Throws InputError if the record is damaged.
  // Rank 0 gives the steps that have been evaluated.
  BestModel(const Config& config, const World& world, bool resumed, const std::vector<Index>& evaluations);

  std::string path() const;
  Index step() const { return step_; }  // 0 until there is one

  // Returns whether this evaluation is the best so far. Of equal scores the first counts.
  bool offer(Index step, const EvalRecord& record);
  void forget_evaluations_after(Index step) { evaluations_.erase(evaluations_.upper_bound(step), evaluations_.end()); }
  std::string record_text() const;  // of score.json
  std::string text() const;         // for the console

  // Whether `train.early_stopping_patience` evaluations up to `step` have brought nothing better.
  bool is_out_of_patience(Index step) const;

 private:
  const Config& config_;
  const World& world_;
  std::string metric_;
  Index step_ = 0;
  double score_ = 0;             // these two are on rank 0
  std::set<Index> evaluations_;  // their steps
};

}  // namespace vit
