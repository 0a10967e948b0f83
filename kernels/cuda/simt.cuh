// What all kernels build on. A thread takes four neighbouring elements, in one access where they are aligned.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>

#include "kernels/cuda/backend.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/runtime.hpp"
#include "kernels/formulas.hpp"

namespace vit::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kBlock = 256;
inline constexpr int kWarps = kBlock / kWarp;
inline constexpr Index kMostThreads = Index{1} << 32U;  // so that a thread finds its place with 32-bit divisions

template <class Arguments>
void start(void (*kernel)(Arguments), cudaStream_t stream, Index blocks, int threads, const Arguments& arguments) {
  if (blocks == 0) return;
  if (blocks * threads > kMostThreads)
    throw std::length_error(std::string("a tensor is too large. ") + kGpuMemoryAdvice);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(threads);
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments), "launch a kernel");
}

// ---- Who does what

__device__ inline int lane() { return static_cast<int>(threadIdx.x % kWarp); }
__device__ inline int warp() { return static_cast<int>(threadIdx.x / kWarp); }
__device__ inline Index own_thread() { return Index{blockIdx.x} * kBlock + threadIdx.x; }
__device__ inline Index own_row() { return Index{blockIdx.x} * kWarps + warp(); }

// A warp for each row.
template <class Arguments>
void by_rows(void (*kernel)(Arguments), cudaStream_t stream, Index rows, const Arguments& arguments) {
  start(kernel, stream, ceil_div(rows, kWarps), kBlock, arguments);
}

struct Spot {
  Index row;  // past the last for a thread that has nothing to do
  Index col;
};

// A thread for each `n` elements of `shape`.
template <int n, class Arguments>
void by_packs(void (*kernel)(Arguments), cudaStream_t stream, const Tensor& shape, const Arguments& arguments) {
  start(kernel, stream, ceil_div(shape.rows * ceil_div(shape.cols, n), kBlock), kBlock, arguments);
}

template <int n>
__device__ inline Spot own_pack(const Tensor& shape) {
  const unsigned pack = blockIdx.x * kBlock + threadIdx.x;
  const auto packs = static_cast<unsigned>(ceil_div(shape.cols, n));
  return {pack / packs, Index{pack % packs} * n};
}

template <class Arguments>
void by_quads(void (*kernel)(Arguments), cudaStream_t stream, const Tensor& shape, const Arguments& arguments) {
  by_packs<4>(kernel, stream, shape, arguments);
}

__device__ inline Spot own_quad(const Tensor& shape) { return own_pack<4>(shape); }

// Calls visit(column) on this lane's packs of a row.
template <int n = 4, class Visit>
__device__ inline void along_row(Index cols, const Visit& visit) {
  for (Index col = Index{n} * lane(); col < cols; col += Index{n} * kWarp) visit(col);
}

// ---- Neighbouring elements

template <class T, int n>
struct alignas(std::min<std::size_t>(n * sizeof(T), 16)) Pack {
  std::array<T, n> items;

  constexpr T& operator[](int i) { return items[i]; }
  constexpr T operator[](int i) const { return items[i]; }
};

template <class T>
using Four = Pack<T, 4>;
using Quad = Four<float>;

template <int n = 4, class Rule>
__device__ inline auto each(const Rule& rule) {
  Pack<decltype(rule(0)), n> pack;
#pragma unroll
  for (int i = 0; i < n; ++i) pack[i] = rule(i);
  return pack;
}

template <int n>
__device__ inline Pack<float, n> operator+(const Pack<float, n>& a, const Pack<float, n>& b) {
  return each<n>([&](int i) { return a[i] + b[i]; });
}
template <int n>
__device__ inline Pack<float, n> operator*(const Pack<float, n>& a, const Pack<float, n>& b) {
  return each<n>([&](int i) { return a[i] * b[i]; });
}
template <int n>
__device__ inline Pack<float, n> operator*(const Pack<float, n>& a, float b) {
  return each<n>([&](int i) { return a[i] * b; });
}
__device__ inline float sum(const Quad& a) { return (a[0] + a[1]) + (a[2] + a[3]); }

template <class T>
__device__ inline bool is_whole(const T* first, Index left) {
  return left >= 4 && reinterpret_cast<std::uintptr_t>(first) % sizeof(Four<T>) == 0;
}

template <class T>
__device__ inline Four<T> read(const T* first, Index left) {
  if (is_whole(first, left)) return *reinterpret_cast<const Four<T>*>(first);
  return each([&](int i) { return i < left ? first[i] : T{}; });
}

template <class T>
__device__ inline void write(T* first, Index left, const Four<T>& values) {
  if (is_whole(first, left)) {
    *reinterpret_cast<Four<T>*>(first) = values;
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < left) first[i] = values[i];
  }
}

// Zeros stand for what is outside the tensor, or for all of one that was left out.
__device__ inline Quad load(const Tensor& from, Index row, Index col) {
  if (row >= from.rows || col >= from.cols) return {};
  if (from.dtype == DType::f32) return read(from.row(row) + col, from.cols - col);
  const Four<std::uint16_t> bits = read(from.row<std::uint16_t>(row) + col, from.cols - col);
  if (from.dtype == DType::f16) return each([&](int i) { return __half2float(__half_raw{bits[i]}); });
  return each([&](int i) { return __bfloat162float(__nv_bfloat16_raw{bits[i]}); });
}

// Leaves out what is outside the tensor.
__device__ inline void store(const Tensor& to, Index row, Index col, const Quad& values) {
  if (row >= to.rows || col >= to.cols) return;
  if (to.dtype == DType::f32) return write(to.row(row) + col, to.cols - col, values);
  write(to.row<std::uint16_t>(row) + col, to.cols - col,
        to.dtype == DType::f16 ? each([&](int i) { return __half_raw(__float2half_rn(values[i])).x; })
                               : each([&](int i) { return __nv_bfloat16_raw(__float2bfloat16_rn(values[i])).x; }));
}

// ---- Sums. All threads that take part must call these, and all get the result.

// Over each `lanes` neighbours in a warp.
template <int lanes = kWarp, class T, class Combine>
__device__ inline T across(T value, const Combine& combine) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(~0U, value, distance));
  return value;
}

template <int lanes = kWarp, class T>
__device__ inline T sum_across(T value) {
  return across<lanes>(value, [](T a, T b) { return a + b; });
}

template <int lanes = kWarp>
__device__ inline float max_across(float value) {
  return across<lanes>(value, [](float a, float b) { return fmaxf(a, b); });
}

// Combines the values of a whole block, through `parts`, which is shared memory.
template <class T, std::size_t warps, class Combine>
__device__ inline T over_block(T value, std::array<double, warps>& parts, const Combine& combine) {
  value = across(value, combine);
  if (lane() == 0) parts[warp()] = value;
  __syncthreads();
  auto all = static_cast<T>(parts[0]);
  for (unsigned i = 1; i < blockDim.x / kWarp; ++i) all = combine(all, static_cast<T>(parts[i]));
  __syncthreads();
  return all;
}

template <class T, std::size_t warps>
__device__ inline T sum_over_block(T value, std::array<double, warps>& parts) {
  return over_block(value, parts, [](T a, T b) { return a + b; });
}

}  // namespace vit::cuda
