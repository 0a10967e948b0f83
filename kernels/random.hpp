#pragma once

#include <array>
#include <cstdint>

#include "kernels/range.hpp"

namespace vit {

using RandomWords = std::array<std::uint32_t, 4>;

// Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
constexpr RandomWords philox(RandomWords counter, std::uint64_t key) {
  auto key_low = static_cast<std::uint32_t>(key);
  auto key_high = static_cast<std::uint32_t>(key >> 32U);
  auto [a, b, c, d] = counter;
#ifndef __CUDACC__
#pragma GCC unroll 10
#endif
  for (int round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t{0xD2511F53} * a;
    const std::uint64_t second = std::uint64_t{0xCD9E8D57} * c;
    a = static_cast<std::uint32_t>(second >> 32U) ^ b ^ key_low;
    b = static_cast<std::uint32_t>(second);
    c = static_cast<std::uint32_t>(first >> 32U) ^ d ^ key_high;
    d = static_cast<std::uint32_t>(first);
    key_low += 0x9E3779B9U;
    key_high += 0xBB67AE85U;
  }
  return {a, b, c, d};
}

// What a draw is for. These numbers are part of every run's result: add to the end, and never renumber.
enum class Purpose : std::uint8_t {
  initial_weights,
  shuffle,
  augment,
  generated_image,
  embedding_dropout,
  attention_dropout,
  attention_output_dropout,
  mlp_dropout,
  attention_path,
  mlp_path,
  rand_augment,
  erase,
  mix,
  resized_crop,
  adapter_dropout,
};

// Random numbers as a function of position. With no state to advance, the layout cannot change a draw.
struct RandomStream {
  std::uint64_t seed = 0;
  Purpose purpose = Purpose::initial_weights;
  std::uint32_t layer = 0;  // below 2^24

  constexpr RandomWords draw(std::uint32_t step, Index position) const {
    const auto bits = static_cast<std::uint64_t>(position);
    const std::uint32_t stream = layer << 8U | static_cast<std::uint32_t>(purpose);
    return philox({static_cast<std::uint32_t>(bits), static_cast<std::uint32_t>(bits >> 32U), step, stream}, seed);
  }
};

// Maps a random word onto 0 .. count - 1, for a count below 2^32.
constexpr Index pick(std::uint32_t word, Index count) {
  return static_cast<Index>(word * static_cast<std::uint64_t>(count) >> 32U);
}

}  // namespace vit
