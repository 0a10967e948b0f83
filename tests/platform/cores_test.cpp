#include "lib/platform/cores.hpp"

#include "tests/support/catch.hpp"

namespace vit::test {
namespace {

TEST_CASE("ranks divide the CPUs that they share", "[platform]") {
  const CpuMask all{1, 1, 1, 1, 1, 1};
  const CpuMask socket{1, 1, 1, 0, 0, 0};
  CHECK(fair_threads({all}) == 6);
  CHECK(fair_threads({all, all, all}) == 2);
  CHECK(fair_threads(std::vector<CpuMask>(8, all)) == 1);
  CHECK(fair_threads({socket, {0, 0, 0, 1, 1, 1}}) == 3);
  CHECK(fair_threads({socket, socket, {0, 0, 0, 1, 1, 1}}) == 1);
}

}  // namespace
}  // namespace vit::test
