#pragma once

#include <ostream>
#include <string>

namespace vit {

// The flags of `plan-conv`, as they were typed: sizes joined by x, in PyTorch's order.
struct ConvQuestion {
  std::string input;   // samples, channels, and 1 to 3 spatial sizes
  std::string weight;  // output channels, input channels, and the kernel's sizes
  std::string stride = "1";
  std::string padding = "0";
  std::string mesh;
  bool bias = false;
};

// Prints what each of the 16 strategies costs its busiest rank.
void plan_conv(const ConvQuestion& question, bool json, std::ostream& out);

}  // namespace vit
