#pragma once

#include "lib/engine/data_wait.hpp"
#include "lib/engine/interruption.hpp"
#include "lib/engine/run.hpp"

namespace vit {

// Takes a run's steps, and reports them. All ranks make the same calls.
class Stepper {
 public:
  explicit Stepper(Run& run) : run_(run) { run.worker.autotune_next_step(); }

  // Returns the signal that has made it give up the step, if one has. The step's time counts from `start`.
  const char* step(Clock::time_point start);

 private:
  void profiled(const std::function<void()>& work);
  void report_profile();
  ExpertBalance balance() const;
  void add_traffic(StepRecord& record) const;

  Run& run_;
  bool interruptible_ = run_.launch.on_cpu() || gains_nothing_from_a_graph(run_.job);
  Index taken_ = 0;     // in this launch
  Index profiled_ = 0;  // of those, or -1 once the profile is out
  DataWait data_wait_;
};

}  // namespace vit
