// What `vit_train plan` prints of the layouts that a search has found.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "lib/plan/search.hpp"

namespace vit {

// Turns a step's time into the figures that people compare. It is the same for all layouts of a job.
struct Throughput {
  Throughput(const Config& config, int ranks, const Machine& machine, Index train_samples);

  double samples_per_second(const StepCost& cost) const { return static_cast<double>(batch_size) / cost.seconds; }
  double share_of_peak(const StepCost& cost) const { return seconds_at_peak / cost.seconds; }
  double epoch_seconds(const StepCost& cost) const { return static_cast<double>(steps_per_epoch) * cost.seconds; }

  Index batch_size;
  Index steps_per_epoch;
  std::optional<Index> tokens;  // in a language model's sample
  double seconds_at_peak;       // that the model's FLOPs take, without what a layout recomputes or repeats
};

// A layout in one line, such as "pp 2 1f1b, dp 4, 3d 2x2x2, 8 microbatches".
std::string name_of(const Job& job);

nlohmann::ordered_json layout_json(const Job& job, const StepCost& cost, const Throughput& throughput);

// The table, and the `sbatch` line and `parallel` block of its first layout.
std::string layouts_text(const std::vector<Candidate>& layouts, int ranks, const Machine& machine,
                         const Throughput& throughput);

}  // namespace vit
