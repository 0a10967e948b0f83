#include "lib/optim/learning_rate.hpp"

#include <cmath>
#include <numbers>

namespace vit {

double learning_rate(const Config& config, Index steps_per_epoch, Index step) {
  const ScheduleConfig& schedule = config.schedule;
  double lr = config.optimizer.lr;
  const double warm_up = schedule.warmup_steps
                             ? static_cast<double>(*schedule.warmup_steps)
                             : std::round(schedule.warmup_epochs * static_cast<double>(steps_per_epoch));
  const auto now = static_cast<double>(step);
  if (now <= warm_up) return lr * now / warm_up;
  if (schedule.name == LrCurve::cosine || schedule.name == LrCurve::linear) {
    const auto total = static_cast<double>(schedule.decay_steps.value_or(config.train.planned_steps(steps_per_epoch)));
    if (now > total) return schedule.min_lr;
    const double done = now - warm_up - 1;
    const double left = schedule.name == LrCurve::linear
                            ? 1 - done / (total - warm_up)
                            : (1 + std::cos(std::numbers::pi * done / (total - warm_up))) / 2;
    lr = schedule.min_lr + (lr - schedule.min_lr) * left;
  } else if (schedule.name == LrCurve::multistep) {
    for (const Index milestone : schedule.milestones) {
      if ((step - 1) / steps_per_epoch >= milestone) lr *= schedule.gamma;
    }
  }
  return lr;
}

}  // namespace vit
