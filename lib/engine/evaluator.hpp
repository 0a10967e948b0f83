#pragma once

#include "lib/engine/run.hpp"
#include "lib/engine/writer.hpp"

namespace vit {

// Evaluates a run, and keeps its best model by `train.metric_for_best_model`. That model's folder records its score, so
// a resumed run knows it. All ranks make the same calls.
class Evaluator {
 public:
  explicit Evaluator(Run& run);  // throws InputError if that record is damaged

  const char* evaluate();  // returns a signal that has come meanwhile, unless the run is complete
  void forget_after(Index step) { evaluated_.erase(evaluated_.upper_bound(step), evaluated_.end()); }
  std::optional<std::string> best_model() const;  // in words

  // Whether `train.early_stopping_patience` evaluations up to `step` have brought nothing better.
  bool is_out_of_patience(Index step) const;

 private:
  void keep_if_best(const EvalRecord& record);

  Run& run_;
  Loader loader_ = run_.launch.loader(Phase::evaluation);
  Writer writer_{run_};
  std::string metric_ = run_.config.train.metric_for_best_model.value_or("");
  std::string best_folder_;
  Index best_step_ = 0;
  double best_score_ = 0;
  std::set<Index> evaluated_;  // the steps
};

}  // namespace vit
