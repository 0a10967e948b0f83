// Sorts tokens by their experts.
#include "kernels/routing.hpp"

#include <cstring>
#include <numeric>

#include "kernels/cpu/kernels.hpp"

namespace vit::cpu {

// A counting sort. The offsets start at each expert's end, and its pairs are placed from the last to the first.
void sort_pairs(const SortPairs& op) {
  const Routing& routing = op.routing;
  const Index held = routing.experts.size();
  std::fill_n(routing.offsets, held + 1, 0);
  for (Index pair = 0; pair < routing.all_pairs(); ++pair) {
    if (const Index group = group_of(routing, pair); group < held) ++routing.offsets[group];
  }
  std::partial_sum(routing.offsets, routing.offsets + held + 1, routing.offsets);
  for (Index pair = routing.all_pairs(); pair-- > 0;) {
    const Index group = group_of(routing, pair);
    routing.places[pair] = group < held ? --routing.offsets[group] : -1;
    if (group < held) routing.pairs[routing.places[pair]] = static_cast<std::int32_t>(pair);
  }
}

void dispatch(const Dispatch& op, Range sorted_rows) {
  for (Index r = sorted_rows.begin; r < sorted_rows.end; ++r)
    std::memcpy(op.sorted.row(r), op.tokens.row(op.routing.pairs[r] / op.routing.k()),
                op.sorted.cols * size_of(op.sorted.dtype));
}

}  // namespace vit::cpu
