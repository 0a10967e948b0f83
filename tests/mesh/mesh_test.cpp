#include "lib/config/make_mesh.hpp"
#include "lib/engine/summary.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/jobs.hpp"

namespace vit::test {
namespace {

using Ints = std::vector<int>;

Ints grid_of(const std::string& words) {
  const Mesh mesh = make_mesh(config_of(words), std::nullopt);
  Ints grid;
  for (const Axis axis : mesh.mode_axes()) grid.push_back(mesh.size(axis));
  return grid;
}

TEST_CASE("shares tile a range in order, with the longer ones first", "[mesh]") {
  for (Index count = 0; count < 20; ++count) {
    for (Index parts = 1; parts < 9; ++parts) {
      Index next = 3;
      for (Index part = 0; part < parts; ++part) {
        const Range wanted{next, next + count / parts + (part < count % parts ? 1 : 0)};
        CHECK(Range{3, 3 + count}.share(parts, part) == wanted);
        next = wanted.end;
      }
    }
  }
}

TEST_CASE("grids are as even as the size allows", "[mesh]") {
  CHECK(grid_of("tp_mode=2d tp_size=6") == Ints{2, 3});
  CHECK(grid_of("tp_mode=2d tp_size=7") == Ints{1, 7});
  CHECK(grid_of("tp_mode=3d tp_size=4") == Ints{1, 2, 2});
  CHECK(grid_of("tp_mode=3d tp_size=36") == Ints{3, 3, 4});
  CHECK(grid_of("tp_mode=3d tp_size=4096") == Ints{16, 16, 16});
  CHECK(grid_of("tp_mode=2.5d tp_size=8") == Ints{2, 2, 2});
  CHECK(grid_of("tp_mode=2.5d tp_size=16") == Ints{4, 2, 2});
  CHECK(grid_of("tp_mode=2.5d tp_size=4") == Ints{1, 2, 2});
  CHECK(grid_of("tp_mode=2.5d tp_size=12 tp_depth=2") == Ints{2, 2, 3});
}

TEST_CASE("ranks fill the mesh in topo_order", "[mesh]") {
  const std::string degrees = "tp_size=2 pp_size=2 sharding_size=2 ";
  const Mesh pp_first = make_mesh(config_of(degrees), 16);
  CHECK(Place(pp_first, 0).members({Axis::pp}) == Ints{0, 8});
  CHECK(Place(pp_first, 3).members(data_axes()) == Ints{1, 3, 5, 7});
  const Mesh sharding_first = make_mesh(config_of(degrees + "topo_order=sharding_first"), 16);
  CHECK(Place(sharding_first, 0).members({Axis::pp}) == Ints{0, 2});
  // Members are in the order of their coordinates, whatever that makes of their ranks.
  const Mesh reversed = make_mesh(config_of(degrees + "topo_order=[mp,sharding,dp,pp]"), 16);
  CHECK(Place(reversed, 0).members(data_axes()) == Ints{0, 4, 2, 6});
  CHECK(Place(reversed, 4).index(data_axes()) == 1);
}

TEST_CASE("a layout that cannot be is refused with its numbers", "[mesh]") {
  const auto refused = [](const std::string& words, int ranks, const std::string& part) {
    const std::string error = input_error([&] { make_mesh(config_of(words), ranks); });
    INFO(error);
    CHECK(has(error, part));
  };
  refused("tp_size=4 pp_size=2", 12, "12 ranks, but the parallel sizes multiply to 8");
  refused("tp_size=2 dp_size=2", 8, "parallel.dp_size is 2");
  refused("tp_mode=2d tp_size=4 tp_grid=[2,3]", 4, "must multiply to 4, not 6");
  refused("tp_mode=3d tp_size=4 tp_grid=[2,2]", 4, "[output, input, weight]");
  refused("tp_mode=2.5d tp_size=8 tp_depth=3", 8, "must divide 8");
  refused("tp_mode=2d tp_depth=2", 1, "outside 2.5d");
  refused("tp_mode=2d sequence_parallel=true", 1, "for 1d only");
  refused("pp_size=7", 7, "every pipeline chunk needs a layer");
  refused("pp_size=2 virtual_pp_size=2", 2, "needs the interleaved schedule");
  refused("topo_order=[tp]", 3, "leaves out dp, an axis of size 3");
}

TEST_CASE("tensor groups that cross hosts are noticed, with the order that avoids it", "[mesh]") {
  const auto advice = [](const std::string& words, int ranks_per_host) {
    return placement_advice(make_job(config_of(words), 8), fill_hosts(8, ranks_per_host)).value_or("none");
  };
  CHECK(advice("tp_size=4", 4) == "none");
  CHECK(has(advice("tp_size=4 topo_order=[tp,dp]", 4), "parallel.topo_order: [dp, tp] keeps each on one host"));
  CHECK(has(advice("tp_size=4", 2), "a multiple of 4 consecutive ranks"));
}

}  // namespace
}  // namespace vit::test
