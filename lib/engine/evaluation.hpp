// The logits of a data set, brought together from the ranks that hold their parts.
#pragma once

#include <functional>

#include "lib/comm/world.hpp"
#include "lib/engine/worker.hpp"

namespace vit {

using StopCheck = std::function<bool()>;  // all ranks ask it after each batch, and must get the same answer

// All ranks call this. It scores each of the loader's samples, and rank 0 gives their logits to `scorer`, in order.
Totals evaluate(const Job& job, const World& world, Worker& worker, Loader& loader, Scorer& scorer,
                const StopCheck& stop = {});

}  // namespace vit
