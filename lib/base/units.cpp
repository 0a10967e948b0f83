#include "lib/base/units.hpp"

#include <fmt/format.h>

#include <array>
#include <cmath>

namespace vit {

std::string format_bytes(Index bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  const int power = std::ilogb(static_cast<double>(bytes)) / 10;
  return fmt::format("{:.1f} {}", std::ldexp(static_cast<double>(bytes), -10 * power), kUnits.at(power - 1));
}

std::string format_count(Index count) {
  return count < 1000 ? std::to_string(count) : fmt::format("{},{:03}", format_count(count / 1000), count % 1000);
}

std::string format_duration(double seconds) {
  const Index whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

std::string counted(Index count, const std::string& one, const std::string& many) {
  return format_count(count) + " " + (count == 1 ? one : many.empty() ? one + "s" : many);
}

}  // namespace vit
