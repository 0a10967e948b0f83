#include "lib/engine/interruption.hpp"

#include "lib/engine/hosts.hpp"
#include "lib/engine/summary.hpp"
#include "lib/platform/signals.hpp"

namespace vit {

std::function<void()> let_signal_end_step(Context& context) {
  context.is_given_up = must_stop_at_once;
  return [&context] {
    context.is_given_up = nullptr;
    constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
    static constexpr Totals kSpoiled{.loss = kNan, .grad_squares = kNan};
    if (must_stop_at_once()) context.run(Upload{&kSpoiled, context.totals});
  };
}

const char* wait_for_batch(const Loader& loader, const World& world) {
  for (;;) {
    std::array<Index, 2> any{loader.is_ready_within(std::chrono::milliseconds(50)) ? 0 : 1,
                             must_stop_at_once() ? 1 : 0};
    world.max(any);
    if (any[1] != 0) return agree_on_stop(world);
    if (any[0] == 0) return nullptr;
  }
}

bool gains_nothing_from_a_graph(const Job& job) {
  const Config& config = job.config;
  const double long_step = config.precision == Precision::fp32 ? 2e13 : 2e14;  // about half a second on an H100
  const auto tokens = static_cast<double>(config.train.batch_size * job.model->stream(config).tokens);
  return !config.cuda.graphs || 6 * static_cast<double>(count_parameters(job)) * tokens / job.mesh.ranks() > long_step;
}

}  // namespace vit
