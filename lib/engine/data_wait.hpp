#pragma once

#include <fmt/format.h>

#include <array>
#include <optional>
#include <string>
#include <utility>

#include "lib/comm/world.hpp"

namespace vit {

// Notices when steps wait for their data. The next batch is read during a step, so a step that takes hardly longer than
// that reading is being held up by it.
class DataWait {
 public:
  // All ranks call this after each step. Once in a launch, it may return a line for the log.
  std::optional<std::string> note(const World& world, double reading_seconds, double step_seconds) {
    constexpr Index kWindow = 20;      // steps
    constexpr Index kLeastTime = 2e6;  // so that a hiccup does not count
    if (said_) return std::nullopt;
    microseconds_[0] += static_cast<Index>(1e6 * reading_seconds);
    microseconds_[1] += static_cast<Index>(1e6 * step_seconds);
    if (++steps_ % kWindow != 0) return std::nullopt;
    std::array slowest = microseconds_;
    world.max(slowest);
    if (slowest[1] < kLeastTime) return std::nullopt;
    microseconds_ = {};
    const Index steps = std::exchange(steps_, 0);
    said_ = 10 * slowest[0] > 9 * slowest[1];
    if (!said_) return std::nullopt;
    return fmt::format("slow     steps wait for data: reading a batch takes {} ms of a step's {} ms",
                       slowest[0] / steps / 1000, slowest[1] / steps / 1000);
  }

 private:
  std::array<Index, 2> microseconds_{};  // of reading, and of whole steps
  Index steps_ = 0;
  bool said_ = false;
};

}  // namespace vit
