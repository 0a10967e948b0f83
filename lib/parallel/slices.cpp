#include "lib/parallel/slices.hpp"

#include <numeric>

#include "lib/parallel/matmul_plan.hpp"

namespace vit {

SlicePlan::SlicePlan(const ParallelConfig& parallel, const Mesh& mesh, Index samples, Index tokens,
                     const Placement& placement) {
  constexpr Index kMostSlices = 4;   // the first slice's computing and the last one's traffic cannot be hidden
  constexpr Index kLeastRows = 256;  // of a slice's matmuls, below which they slow down more than overlap gains
  const MatmulPlan plan(Place(mesh, 0), mode_roles(mesh, Half::first), {}, {});
  unit_ = std::lcm(mesh.size(plan.x.samples), mesh.size(plan.y.samples));
  units_ = ceil_div(samples, unit_);

  // Ring attention hides its own traffic. Within a CPU host, the cores that compute also move the data.
  const Axes trading = parallel.sep_mode == SepMode::all_to_all ? Axes{Axis::sep} : Axes{};
  const Axes axes = plan.x_exchange.axes() + plan.y_exchange.axes() + trading;
  const bool overlaps = mesh.size(axes) > 1 &&
                        (placement.on_gpus || (!placement.hosts.empty() && crosses_hosts(mesh, axes, placement.hosts)));
  const Index unit_rows = plan.multiplied.shard(Place(mesh, 0), {{0, unit_}, {0, tokens}}).size();
  const Index automatic = overlaps ? std::clamp<Index>(units_ / ceil_div(kLeastRows, unit_rows), 1, kMostSlices) : 1;
  count_ = static_cast<int>(std::min(parallel.num_slices.value_or(automatic), units_));
}

}  // namespace vit
