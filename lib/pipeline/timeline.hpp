// When each task of a schedule runs, if a forward takes one unit of time, each half of a backward takes one, and a
// transfer takes none but needs both of its stages at their exchange.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lib/pipeline/schedule.hpp"

namespace vit {

// Calls run(stage, number of its step, start) once the step's exchange has met, for the time at which the step ends.
// Returns when the last one does.
Index play(const Schedule& schedule, const std::function<Index(int, std::size_t, Index)>& run);

struct Timeline {
  struct Entry {
    StageTask task;
    Range time;
  };

  explicit Timeline(const Schedule& schedule);

  double idle_share() const;
  std::string draw(int stage, Index most_columns) const;

  std::vector<std::vector<Entry>> stages;
  Index length = 0;
};

}  // namespace vit
