#include "lib/config/make_mesh.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <numeric>

#include "lib/base/error.hpp"

namespace vit {
namespace {

constexpr double kMostRanks = 1 << 20;

// The smallest depth above 1 that leaves a square above 1.
Index default_depth(Index size) {
  for (Index depth = 2; depth * 4 <= size; ++depth) {
    const auto side = static_cast<Index>(std::sqrt(size / depth));
    if (depth * side * side == size) return depth;
  }
  return 1;
}

std::vector<int> tensor_grid(const Config& config, const Mode& mode) {
  const ParallelConfig& parallel = config.parallel;
  const auto conflict = [&](const char* key, const std::string& problem, const char* other) {
    return InputError(fmt::format("{}, {}, because {}", config.quote(key), problem, config.quote(other)));
  };
  const bool has_depth = mode.axes[0].name == "depth";
  if (parallel.tp_depth && !has_depth)
    throw conflict("parallel.tp_depth", "and must be null outside 2.5d", "parallel.tp_mode");

  if (parallel.tp_grid) {
    const std::vector<Index>& grid = *parallel.tp_grid;
    std::vector<std::string_view> names;
    names.reserve(mode.axes.size());
    for (const ModeAxis& axis : mode.axes) names.push_back(axis.name);
    if (grid.size() != names.size()) {
      throw conflict("parallel.tp_grid", fmt::format("and must give the sizes of [{}]", fmt::join(names, ", ")),
                     "parallel.tp_mode");
    }
    Index product = 1;
    for (const Index size : grid) product *= size;
    if (product != parallel.tp_size) {
      throw conflict("parallel.tp_grid", fmt::format("and must multiply to {}, not {}", parallel.tp_size, product),
                     "parallel.tp_size");
    }
    if (parallel.tp_depth.value_or(grid[0]) != grid[0])
      throw conflict("parallel.tp_depth", fmt::format("and must be {}", grid[0]), "parallel.tp_grid");
    return {grid.begin(), grid.end()};
  }

  if (!has_depth) return even_grid(static_cast<int>(parallel.tp_size), static_cast<int>(mode.axes.size()));
  const Index depth = parallel.tp_depth.value_or(default_depth(parallel.tp_size));
  if (parallel.tp_size % depth != 0)
    throw conflict("parallel.tp_depth", fmt::format("and must divide {}", parallel.tp_size), "parallel.tp_size");
  std::vector<int> grid = even_grid(static_cast<int>(parallel.tp_size / depth), 2);
  grid.insert(grid.begin(), static_cast<int>(depth));
  return grid;
}

int data_parallel_size(const Config& config, std::optional<int> ranks) {
  const ParallelConfig& parallel = config.parallel;
  double product = 1;
  std::vector<std::string> factors;
  for (const auto& [key, size] : {std::pair{"parallel.tp_size", parallel.tp_size},
                                  {"parallel.pp_size", parallel.pp_size},
                                  {"parallel.sharding_size", parallel.sharding_size},
                                  {"parallel.sep_size", parallel.sep_size},
                                  {"parallel.dp_size", parallel.dp_size.value_or(1)}}) {
    product *= static_cast<double>(size);
    if (size > 1 || config.origins.contains(key)) factors.push_back(config.quote(key));
  }
  const std::string sizes_text =
      fmt::format("the parallel sizes multiply to {:.0f}: {}", product, fmt::join(factors, ", "));
  if (product > kMostRanks)
    throw InputError(fmt::format("a job has at most {:.0f} ranks, but {}", kMostRanks, sizes_text));
  const auto needed = static_cast<int>(product);
  const Index ep_of_dp = parallel.ep_size / std::gcd(parallel.ep_size, parallel.sharding_size);
  const int given = ranks.value_or(
      parallel.dp_size ? needed : static_cast<int>(std::min(kMostRanks, product * static_cast<double>(ep_of_dp))));
  if (parallel.dp_size ? given != needed : given % needed != 0) {
    throw InputError(fmt::format("the job has {} {}, but {}. Use {}{}, as in mpirun -np {}", given,
                                 given == 1 ? "rank" : "ranks", sizes_text, parallel.dp_size ? "" : "a multiple of ",
                                 needed, needed));
  }
  const Index size = parallel.dp_size.value_or(given / needed);
  if (size % ep_of_dp == 0) return static_cast<int>(size);
  throw InputError(fmt::format("{}, which must divide the replicas, and {} ranks make {} of those: dp {} x sharding {}",
                               config.quote("parallel.ep_size"), given, size * parallel.sharding_size, size,
                               parallel.sharding_size));
}

Axes axis_order(const Config& config, const Mesh::Sizes& sizes) {
  const std::map<std::string, Axes> named{{"pp", {Axis::pp}},
                                          {"dp", {Axis::dp}},
                                          {"sharding", {Axis::sharding}},
                                          {"sep", {Axis::sep}},
                                          {"tp", tensor_axes()}};
  Axes order;
  for (const std::string& name : config.parallel.topo_order) order = order + named.at(name);
  for (const auto& [name, axes] : named) {
    int size = 1;
    for (const Axis axis : axes - order) size *= sizes[static_cast<std::size_t>(axis)];
    if (size > 1)
      throw InputError(
          fmt::format("{}, which leaves out {}, an axis of size {}", config.quote("parallel.topo_order"), name, size));
  }
  return (all_axes() - order) + order;
}

void check_pipeline(const Config& config) {
  const ParallelConfig& parallel = config.parallel;
  const std::string chunks = config.quote("parallel.virtual_pp_size");
  if (parallel.virtual_pp_size > 1 && parallel.pp_schedule != PipelineKind::interleaved) {
    throw InputError(
        fmt::format("{}, which needs the interleaved schedule, but {}", chunks, config.quote("parallel.pp_schedule")));
  }
  if (parallel.pp_size * parallel.virtual_pp_size > config.model.num_hidden_layers) {
    throw InputError(fmt::format("every pipeline chunk needs a layer, but {}, {} and {}",
                                 config.quote("parallel.pp_size"), chunks, config.quote("model.num_hidden_layers")));
  }
}

}  // namespace

Mesh make_mesh(const Config& config, std::optional<int> ranks) {
  const ParallelConfig& parallel = config.parallel;
  const Mode* mode = find_mode(parallel.tp_mode, parallel.sequence_parallel);
  if (mode == nullptr) {
    throw InputError(fmt::format("{}, which is for 1d only, but {}; parallel.sep_size splits tokens in any mode",
                                 config.quote("parallel.sequence_parallel"), config.quote("parallel.tp_mode")));
  }
  check_pipeline(config);
  std::vector<int> grid = tensor_grid(config, *mode);
  grid.resize(tensor_axes().size(), 1);
  const Mesh::Sizes sizes{static_cast<int>(parallel.pp_size),
                          data_parallel_size(config, ranks),
                          static_cast<int>(parallel.sharding_size),
                          static_cast<int>(parallel.sep_size),
                          grid[0],
                          grid[1],
                          grid[2]};
  return {*mode, sizes, axis_order(config, sizes), static_cast<int>(parallel.ep_size)};
}

std::optional<std::string> grid_advice(const Config& config, const Mesh& mesh) {
  const ParallelConfig& parallel = config.parallel;
  const std::vector<int> grid = tensor_grid(config, mesh.mode());
  const Index chosen = parallel.tp_depth ? 1 : 0;  // of the leading axes, by the user
  if (grid.size() == 1 || std::count(grid.begin() + chosen, grid.end(), 1) == 0) return std::nullopt;
  if (parallel.tp_grid && parallel.tp_size > 1) return std::nullopt;
  std::vector<Index> full(grid.size(), 2);
  full[0] = parallel.tp_depth.value_or(2);
  const std::string actual =
      parallel.tp_size > 1
          ? fmt::format("the grid is {}, and an axis of size 1 splits nothing", fmt::join(grid, " x "))
          : fmt::format("there is no tensor parallelism{}",
                        mesh.size(data_axes()) > 1 ? ", and the ranks are data-parallel replicas" : "");
  return fmt::format("{}, but {}, so {}. The smallest full grid is {}, with parallel.tp_size={}",
                     config.quote("parallel.tp_mode"), config.quote("parallel.tp_size"), actual, fmt::join(full, " x "),
                     full[0] << (full.size() - 1));
}

}  // namespace vit
