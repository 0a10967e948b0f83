#pragma once

#include <functional>

#include "lib/pipeline/schedule.hpp"

namespace vit {

// Runs one stage's steps. A step waits for its receives only. Its sends travel during the tasks that follow, until
// their mailbox is needed again. No traffic is under way when this returns.
void run_stage(const StageSchedule& schedule, Group& pipeline, const std::function<Tensor(const Transfer&)>& mailbox,
               const std::function<void(const StageTask&)>& run);

}  // namespace vit
