// Kernels that are bound by memory take eight elements a thread, and are compiled for each type. A kernel for `Any`
// finds the type at run time, and takes every shape and alignment.
#pragma once

#include <type_traits>

#include "kernels/cuda/simt.cuh"

namespace vit::cuda {

using Octet = Pack<float, 8>;

__device__ inline float sum(const Octet& a) {
  return ((a[0] + a[1]) + (a[2] + a[3])) + ((a[4] + a[5]) + (a[6] + a[7]));
}

// ---- Choosing a kernel

struct Any {};

// For the operands that are always f32, in a kernel for T.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, Any>, Any, float>;

// Whether each tensor that is given has that type, and rows that are whole, aligned octets.
template <class... Tensors>
bool are_regular(DType dtype, const Tensors&... tensors) {
  const auto is_regular = [&](const Tensor& t) {
    return t.dtype == dtype && reinterpret_cast<std::uintptr_t>(t.data) % 16 == 0 && t.cols % 8 == 0 &&
           (t.stride % 8 == 0 || t.rows == 1);
  };
  return ((!tensors.given() || is_regular(tensors)) && ...);
}

// These call `visit` with a value of the kernel's type, or with one for its input and one for its output.
template <class Visit>
void with_type(DType dtype, const Visit& visit) {
  if (dtype == DType::f32) return visit(float{});
  dtype == DType::f16 ? visit(__half{}) : visit(__nv_bfloat16{});
}

template <class Visit>
void specialise(bool regular, DType dtype, const Visit& visit) {
  regular ? with_type(dtype, visit) : visit(Any{});
}

template <class Visit>
void specialise(bool regular, DType from, DType to, const Visit& visit) {
  if (regular && from == to) return with_type(to, [&](auto type) { visit(type, type); });
  if (regular && from == DType::f32) return with_type(to, [&](auto type) { visit(float{}, type); });
  if (regular && to == DType::f32) return with_type(from, [&](auto type) { visit(type, float{}); });
  visit(Any{}, Any{});
}

// ---- Accesses, of 16 bytes unless T is Any. As with quads, what is outside the tensor reads as zero and is not
// written.

template <class T>
__device__ inline Octet load8(const Tensor& from, Index row, Index col) {
  if constexpr (std::is_same_v<T, Any>) {
    const Quad low = load(from, row, col);
    const Quad high = load(from, row, col + 4);
    return each<8>([&](int i) { return i < 4 ? low[i % 4] : high[i % 4]; });
  } else {
    if (row >= from.rows || col >= from.cols) return {};
    const std::byte* first = from.data + (row * from.stride + col) * Index{sizeof(T)};
    if constexpr (std::is_same_v<T, float>) {
      return *reinterpret_cast<const Octet*>(first);
    } else {
      const auto words = *reinterpret_cast<const Four<std::uint32_t>*>(first);
      return each<8>([&](int i) {
        const auto bits = static_cast<std::uint16_t>(words[i / 2] >> 16 * (i % 2));
        return std::is_same_v<T, __half> ? __half2float(__half_raw{bits}) : __bfloat162float(__nv_bfloat16_raw{bits});
      });
    }
  }
}

template <class T>
__device__ inline std::uint32_t round_pair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2_raw pair = __floats2half2_rn(low, high);
    return std::uint32_t{pair.y} << 16U | pair.x;
  } else {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return std::uint32_t{pair.y} << 16U | pair.x;
  }
}

template <class T>
__device__ inline void store8(const Tensor& to, Index row, Index col, const Octet& values) {
  if constexpr (std::is_same_v<T, Any>) {
    store(to, row, col, each([&](int i) { return values[i]; }));
    store(to, row, col + 4, each([&](int i) { return values[4 + i]; }));
  } else {
    if (row >= to.rows || col >= to.cols) return;
    std::byte* first = to.data + (row * to.stride + col) * Index{sizeof(T)};
    if constexpr (std::is_same_v<T, float>) {
      *reinterpret_cast<Octet*>(first) = values;
    } else {
      *reinterpret_cast<Four<std::uint32_t>*>(first) =
          each([&](int i) { return round_pair<T>(values[2 * i], values[2 * i + 1]); });
    }
  }
}

// ---- Dropout

// The 16-bit draws of eight elements, low bits first.
struct Draws {
  std::uint64_t low;
  std::uint64_t high;
};

__device__ inline Draws draws_of(const Dropout& dropout, std::uint64_t octet) {
  const RandomWords words = dropout.random.draw(dropout.state->step, static_cast<Index>(octet));
  return {std::uint64_t{words[1]} << 32U | words[0], std::uint64_t{words[3]} << 32U | words[2]};
}

// `draws` has the element's in its low bits.
__device__ inline float factor_of(const Dropout& dropout, std::uint64_t draws) {
  return static_cast<int>(draws & 0xFFFFU) < dropout.threshold() ? 0 : 1 / (1 - dropout.probability);
}

// What dropout multiplies the eight elements from `first` by. They may straddle two calls of the generator.
__device__ inline Octet dropout_factors(const Dropout& dropout, std::uint64_t first) {
  Draws own = draws_of(dropout, first / 8);
  if (const auto offset = static_cast<unsigned>(first % 8); offset > 0) {
    Draws next = draws_of(dropout, first / 8 + 1);
    if (offset >= 4) {
      own = {own.high, next.low};
      next.low = next.high;
    }
    if (const unsigned shift = 16 * (offset % 4); shift > 0)
      own = {own.low >> shift | own.high << (64 - shift), own.high >> shift | next.low << (64 - shift)};
  }
  return each<8>([&](int i) { return factor_of(dropout, (i < 4 ? own.low : own.high) >> 16 * (i % 4)); });
}

// Applies both of a copy's dropouts to an octet of `op.from`.
__device__ inline Octet dropped(const DropoutAdd& op, Index row, Index col, Octet values) {
  if (!op.dropout.active() && !op.drop_path.active()) return values;
  const GlobalOffset& offset = op.offset;
  const auto tokens = static_cast<unsigned>(offset.tokens.size());
  const std::uint64_t sample = offset.first_sample + static_cast<unsigned>(row) / tokens;
  if (op.drop_path.active()) {
    const Draws draws = draws_of(op.drop_path, sample / 8);
    values = values * factor_of(op.drop_path, (sample % 8 < 4 ? draws.low : draws.high) >> 16 * (sample % 4));
  }
  if (!op.dropout.active()) return values;
  const std::uint64_t token = sample * offset.all_tokens + offset.tokens.begin + static_cast<unsigned>(row) % tokens;
  return values * dropout_factors(op.dropout, token * offset.all_features + offset.first_feature + col);
}

}  // namespace vit::cuda
