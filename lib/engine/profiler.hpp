#pragma once

#include "lib/engine/launch.hpp"
#include "lib/profile/recorder.hpp"

namespace vit {

// --profile: records a few steps early in a launch, and reports as soon as it has them. All ranks make the same calls.
class Profiler {
 public:
  Profiler(const Config& config, const World& world, Launch& launch)
      : config_(config), world_(world), launch_(launch) {}

  // Runs a step. `steps_left` counts those that follow it.
  void step(Index steps_left, const std::function<void()>& work);

  // Prints the table and writes the trace, once there are five steps or the run is ending.
  void report_if_due(bool ending);

 private:
  const Config& config_;
  const World& world_;
  Launch& launch_;
  Index skipped_ = 0;
  Index recorded_ = 0;
  bool reported_ = false;
};

}  // namespace vit
