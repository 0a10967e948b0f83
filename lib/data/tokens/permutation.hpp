#pragma once

#include <bit>
#include <utility>

#include "kernels/random.hpp"

namespace vit {

// A shuffled order of 0 .. size - 1 that takes no memory. A Feistel network permutes the numbers of an even count of
// bits, and is applied again until the result is below `size`: Black and Rogaway's cycle walking.
struct Permutation {
  Index size = 0;
  std::uint64_t seed = 0;
  std::uint32_t epoch = 0;

  constexpr Index operator()(Index position) const {
    constexpr std::uint32_t kRounds = 8;
    constexpr std::uint64_t kLeastBits = 6;  // a narrower network favours some orders
    const auto end = static_cast<std::uint64_t>(size);
    const std::uint64_t half = (std::max<std::uint64_t>(std::bit_width(end - 1), kLeastBits) + 1) / 2;
    const std::uint64_t mask = (std::uint64_t{1} << half) - 1;
    auto value = static_cast<std::uint64_t>(position);
    do {
      std::uint64_t left = value >> half;
      std::uint64_t right = value & mask;
      for (std::uint32_t round = 0; round < kRounds; ++round) {
        left ^= RandomStream{seed, Purpose::shuffle, round}.draw(epoch, static_cast<Index>(right))[0] & mask;
        std::swap(left, right);
      }
      value = left << half | right;
    } while (value >= end);
    return static_cast<Index>(value);
  }
};

}  // namespace vit
