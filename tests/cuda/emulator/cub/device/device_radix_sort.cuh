// A double of CUB's radix sort, which stands before the real header.
#pragma once

#include <algorithm>
#include <cstring>

#include "tests/cuda/emulator/machine.hpp"

namespace cub {

struct DeviceRadixSort {
  // NOLINTNEXTLINE(readability-identifier-naming): CUB names it
  static cudaError_t SortKeys(void* spare, std::size_t& spare_bytes, const std::uint64_t* from, std::uint64_t* to,
                              int count, int begin_bit, int end_bit, cudaStream_t stream) {
    using namespace vit::emulator;
    const std::size_t bytes = count * sizeof *from;
    const std::size_t needed = bytes + 1000;
    if (spare == nullptr) {
      spare_bytes = needed;
      return cudaSuccess;
    }
    require(spare_bytes >= needed && from != to, "a sort lacks room");
    require(0 <= begin_bit && begin_bit < end_bit && end_bit <= 64, "a sort's bits are out of range");
    require_on_device(spare, needed, "a sort's spare memory");
    for (const std::uint64_t* keys : {from, static_cast<const std::uint64_t*>(to)})
      require_on_device(keys, bytes, "a sort's keys");
    enqueue(stream, "kernel", [=] {
      std::memset(spare, 0xFF, needed);
      std::memcpy(to, from, bytes);
      const auto digits = [=](std::uint64_t key) { return key << (64 - end_bit) >> (64 - end_bit + begin_bit); };
      std::ranges::stable_sort(to, to + count, {}, digits);
    });
    return cudaSuccess;
  }
};

}  // namespace cub
