#include "apps/command.hpp"

#include <iostream>

namespace vit {

void answer(const World& world, const std::function<void(std::ostream&)>& write) {
  world.run_or_fail_on_all_ranks([&] {
    if (world.rank() != 0) return;
    write(std::cout);
    if (!std::cout.flush()) throw std::runtime_error("cannot write to standard output");
  });
}

void answer(const World& world, const std::string& text) {
  answer(world, [&](std::ostream& out) { out << text; });
}

}  // namespace vit
