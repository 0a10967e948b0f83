// TERM and INT give up the step in hand, since mpirun kills its ranks a second later. The weights are whole until the
// update, so the step before can still be saved.
#pragma once

#include <functional>

#include "lib/engine/job.hpp"

namespace vit {

// A rank that gets such a signal computes nothing more, but still takes part in every collective, so the ranks need not
// agree on when to stop. Call the result before the update, or after an evaluation's batch. On such a rank it makes the
// step's totals NaN, which reach all ranks with the gradient's norm, and the optimizer then changes nothing.
std::function<void()> let_signal_end_step(Context& context);

// All ranks call this. It returns null when all have their next batch, or such a signal as soon as any has one.
const char* wait_for_batch(const Loader& loader, const World& world);

// A captured graph cannot be given up. It saves only the time of launches, which a long step does not notice.
bool gains_nothing_from_a_graph(const Job& job);

}  // namespace vit
