// A convolution is a matmul with R = samples, K = input channels and N = output channels. Each of two mesh axes splits
// one of these or nothing, and keeps the operand that is left whole, which gives 16 strategies.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "lib/mesh/modes.hpp"

namespace vit {

struct ConvStrategy {
  // Output = input x weight, such as "S0S1 = S0R x RS1". S0 is split over axis 0, S01 over both, and R is replicated.
  std::string name;
  std::array<std::optional<Role>, 2> roles;
};

const std::vector<ConvStrategy>& conv_strategies();
const ConvStrategy* find_conv_strategy(std::string_view name);  // null if there is none

}  // namespace vit
