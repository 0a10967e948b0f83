// What `vit_train plan` prints of the layouts that a search has found.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "lib/plan/search.hpp"

namespace vit {

// Turns a step's time into the figures that people compare. It is the same for all layouts of a job.
struct Yardstick {
  Yardstick(const Config& config, int ranks, const Machine& machine, Index train_images);

  double samples_per_second(const Price& price) const { return static_cast<double>(batch_size) / price.seconds; }
  double share_of_peak(const Price& price) const { return seconds_at_peak / price.seconds; }
  double epoch_seconds(const Price& price) const { return static_cast<double>(steps_per_epoch) * price.seconds; }

  Index batch_size;
  Index steps_per_epoch;
  double seconds_at_peak;  // for the model's FLOPs, which leave out what a layout recomputes or repeats
};

// Such as "pp 2 1f1b, dp 4, 3d 2x2x2, 8 microbatches".
std::string name_of(const Job& job);

nlohmann::ordered_json layout_json(const Job& job, const Price& price, const Yardstick& yardstick);

// The table, and the `parallel` block of its first layout.
std::string layouts_text(const std::vector<Candidate>& layouts, int ranks, const Yardstick& yardstick);

}  // namespace vit
