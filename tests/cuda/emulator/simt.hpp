// Goes in front of a .cu file, so that a host compiler takes it and its kernels run on the CPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

namespace vit::emulator {

struct Position {
  uint3 thread;
  uint3 block;
  dim3 grid;
  dim3 block_size;
};
extern Position position;  // of the thread that is running

cudaError_t enqueue_kernel(const cudaLaunchConfig_t& config, std::function<void()> kernel);
void meet_block();
std::uint64_t swap_in_warp(unsigned mask, std::uint64_t bits, unsigned distance);

// The arguments are copied now, and the kernel runs later.
template <class Arguments>
cudaError_t launch_kernel(const cudaLaunchConfig_t* config, void (*kernel)(Arguments), const Arguments& arguments) {
  static_assert(std::is_trivially_copyable_v<Arguments> && sizeof(Arguments) <= 4096);
  return enqueue_kernel(*config, [kernel, arguments] { kernel(arguments); });
}

template <class T>
T shuffle(unsigned mask, T value, int distance) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = swap_in_warp(mask, bits, distance);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// The only atomic, since those on floats would make a run differ from the last. It tells other blocks that this one's
// results are ready. They never run at the same time here, so it checks that every thread has passed its fence.
unsigned increment(unsigned* counter, unsigned most);
void fence();

}  // namespace vit::emulator

inline const dim3& gridDim = vit::emulator::position.grid;
inline const dim3& blockDim = vit::emulator::position.block_size;

// Blocks run one after another, so shared memory is static. It has a section of its own, which is filled with NaN
// before each block. Under ASan it has red zones instead.
// NOLINTBEGIN(bugprone-reserved-identifier)
#undef __shared__
#ifdef __SANITIZE_ADDRESS__
#define __shared__
#else
#define __shared__ __attribute__((section("vit_shared")))
#endif
#undef __launch_bounds__
#define __launch_bounds__(...)
#define __syncthreads vit::emulator::meet_block
#define __syncwarp() vit::emulator::swap_in_warp(~0U, 0, 0)
#define __shfl_xor_sync vit::emulator::shuffle
#define __threadfence vit::emulator::fence
// NOLINTEND(bugprone-reserved-identifier)
#define atomicInc vit::emulator::increment
#define threadIdx vit::emulator::position.thread
#define blockIdx vit::emulator::position.block
#define cudaLaunchKernelEx vit::emulator::launch_kernel
#define cudaFuncGetAttributes(attributes, kernel) \
  ::cudaFuncGetAttributes(attributes, reinterpret_cast<const void*>(kernel))
