// Numbers as people read them.
#pragma once

#include <string>

#include "kernels/range.hpp"

namespace vit {

std::string format_bytes(Index bytes);                                                   // 12.2 MiB
std::string format_count(Index count);                                                   // 3,195,146
std::string format_duration(double seconds);                                             // 1:02:03
std::string counted(Index count, const std::string& one, const std::string& many = "");  // 1 rank, 8 ranks

}  // namespace vit
