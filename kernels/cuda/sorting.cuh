// Sorts numbers by their group, and keeps their order within one.
#pragma once

#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "kernels/cuda/simt.cuh"

namespace vit::cuda {

using Key = std::uint64_t;  // the group is its high half, and the number its low half

__device__ inline Key key_of(Index group, Index number) {
  return static_cast<Key>(group) << 32U | static_cast<Key>(number);
}
__device__ inline Index group_in(Key key) { return static_cast<Index>(key >> 32U); }
__device__ inline Index number_in(Key key) { return static_cast<std::uint32_t>(key); }

template <class Operation>
struct Keyed {
  Operation op;
  Key* keys;
};

// `make_keys` has a thread for each number. A radix sort is stable, so it needs only the bits of the groups.
template <class Operation>
Keyed<Operation> sort_keys(void (*make_keys)(Keyed<Operation>), cudaStream_t stream, const Operation& op, Index count,
                           Index last_group, Workspace& workspace) {
  const auto end_bit = static_cast<int>(32 + std::bit_width(static_cast<Key>(last_group) | 1U));
  std::size_t spare_bytes = 0;
  const auto sort = [&](void* spare, const Key* from, Key* to) {
    check(cub::DeviceRadixSort::SortKeys(spare, spare_bytes, from, to, static_cast<int>(count), 32, end_bit, stream),
          "sort tokens");
  };
  sort(nullptr, nullptr, nullptr);  // which only sets the bytes
  const Index room = round_up(count, kAlignment);
  auto* keys = reinterpret_cast<Key*>(workspace.take(static_cast<Index>(2 * room * sizeof(Key) + spare_bytes)));
  start(make_keys, stream, ceil_div(count, kBlock), kBlock, {op, keys});
  sort(keys + 2 * room, keys, keys + room);
  return {op, keys + room};
}

}  // namespace vit::cuda
