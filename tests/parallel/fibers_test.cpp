#include "lib/parallel/fibers.hpp"

#include <memory>
#include <stdexcept>
#include <string>

#include "tests/support/catch.hpp"

namespace vit::test {
namespace {

TEST_CASE("fibers take turns in order, until the longest has ended", "[parallel]") {
  Fibers fibers;
  for (int run = 0; run < 2; ++run) {
    std::string turns;
    fibers.run(3, [&](int fiber) {
      for (int turn = 0; turn < (fiber == 1 ? 3 : 2); ++turn) {
        turns += std::to_string(fibers.index());
        fibers.yield();
      }
    });
    CHECK(turns == "0120121");
    CHECK(fibers.count() == 1);
  }
}

TEST_CASE("an error in one fiber unwinds the others and reaches the caller", "[parallel]") {
  Fibers fibers;
  const auto held = std::make_shared<int>(0);
  const auto work = [&](int fiber) {
    const std::vector<std::shared_ptr<int>> on_its_stack{held};
    if (fiber == 1) throw std::length_error("too large");
    fibers.yield();
    ++*on_its_stack.front();
  };
  CHECK_THROWS_AS(fibers.run(3, work), std::length_error);
  CHECK(*held == 0);
  CHECK(held.use_count() == 1);
}

}  // namespace
}  // namespace vit::test
