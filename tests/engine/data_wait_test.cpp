#include "lib/engine/data_wait.hpp"

#include "tests/support/catch.hpp"
#include "tests/support/helpers.hpp"

namespace vit::test {
namespace {

TEST_CASE("steps that wait for their data are reported once, and a hiccup is not", "[engine]") {
  const auto lines = [](double reading_seconds, double step_seconds, int steps) {
    DataWait wait;
    std::string text;
    for (int step = 0; step < steps; ++step) text += wait.note(world(), reading_seconds, step_seconds).value_or("");
    return text;
  };
  CHECK(has(lines(0.25, 0.25, 20), "250 ms of a step's 250 ms"));
  CHECK(lines(0.25, 0.25, 100) == lines(0.25, 0.25, 20));
  CHECK(lines(0.125, 0.25, 100).empty());
  CHECK(lines(0.01, 0.01, 100).empty());
}

}  // namespace
}  // namespace vit::test
