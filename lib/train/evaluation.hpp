// The logits of a data set, brought together from the ranks that hold their parts.
#pragma once

#include <functional>
#include <span>

#include "lib/comm/world.hpp"
#include "lib/train/run_folder.hpp"
#include "lib/train/worker.hpp"

namespace vit {

using LogitVisitor = std::function<void(Index image, std::span<const float> logits)>;
using StopCheck = std::function<bool()>;  // all ranks ask it after each batch, and must get the same answer

// All ranks call this. It scores each of the loader's images, and rank 0 visits their logits in order.
Totals evaluate_logits(const Job& job, const World& world, Worker& worker, Loader& loader, const LogitVisitor& visit,
                       const StopCheck& stop = {});

struct Score {
  Totals totals;
  Confusion confusion;  // on rank 0
};

// The same, for a loader of `dataset`, whose labels are the truth.
Score score(const Job& job, const World& world, Worker& worker, Loader& loader, const Dataset& dataset,
            const StopCheck& stop = {});

}  // namespace vit
