// The tensor-parallel modes. Every layer with a weight computes Y[R,N] = X[R,K] W[K,N], and a mode only says which of
// these dimensions each of its mesh axes splits. All communication follows from that: see docs/modes.md.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace vit {

// The dimension that an axis splits. That leaves one operand unsplit: W for R, Y for K, and X for N.
enum class Role : std::uint8_t { r, k, n };

// How the ranks of the axis store the operand that is left.
enum class Stored : std::uint8_t { whole, split_on_k, split_on_n, split_on_samples, split_on_tokens };

struct Duty {
  Role role;
  Stored stored;
};

// Matmuls come in pairs: the first leaves the residual stream, and the second returns to it.
enum class Half : std::uint8_t { first, second };

struct ModeAxis {
  std::string_view name;
  Duty first;
  Duty second;
};

struct Mode {
  std::string_view name;
  std::vector<ModeAxis> axes;  // slowest first
  bool sequence_parallel = false;
};

const std::vector<Mode>& modes();
const Mode* find_mode(std::string_view name, bool sequence_parallel);  // null if there is none

}  // namespace vit
