#pragma once

#include <cassert>
#include <cstddef>
#include <cstdint>

#include "kernels/range.hpp"

// For functions that GPU kernels call too. A constexpr function needs no mark.
#ifdef __CUDACC__
#define VIT_PORTABLE __host__ __device__
#else
#define VIT_PORTABLE
#endif

namespace vit {

enum class DType : std::uint8_t { u8, i32, bf16, f16, f32, f64 };

// How matmuls are computed. TF32 stores as fp32, and lets a GPU round the operands to 11 bits.
enum class Precision : std::uint8_t { fp32, tf32, bf16, fp16 };

constexpr DType operand_type(Precision precision) {
  return precision == Precision::bf16 ? DType::bf16 : precision == Precision::fp16 ? DType::f16 : DType::f32;
}

constexpr Index size_of(DType dtype) {
  switch (dtype) {
    case DType::u8: return 1;
    case DType::bf16:
    case DType::f16: return 2;
    case DType::i32:
    case DType::f32: return 4;
    case DType::f64: return 8;
  }
  return 0;
}

// A view of a row-major matrix in a backend's memory. It owns nothing, and only that backend reads through it.
// Activations are [samples x tokens, features], and vectors are one row.
struct Tensor {
  std::byte* data = nullptr;
  DType dtype = DType::f32;
  Index rows = 0;
  Index cols = 0;
  Index stride = cols;  // elements from one row to the next

  constexpr bool given() const { return data != nullptr; }  // false for an optional operand that was left out
  Index size() const { return rows * cols; }
  Index bytes() const { return size() * size_of(dtype); }
  bool dense() const { return stride == cols || rows <= 1; }

  template <class T = float>
  VIT_PORTABLE T* row(Index r) const {
    return reinterpret_cast<T*>(data + r * stride * size_of(dtype));
  }

  Tensor row_range(Range range) const {
    assert(0 <= range.begin && range.end <= rows);
    return {row<std::byte>(range.begin), dtype, range.size(), cols, stride};
  }

  Tensor col_range(Range range) const {
    assert(0 <= range.begin && range.end <= cols);
    return {data + range.begin * size_of(dtype), dtype, rows, range.size(), stride};
  }

  // Rows 0, n, 2n and so on.
  Tensor every(Index n) const { return {data, dtype, rows / n, cols, stride * n}; }

  // A vector as `count` equal rows.
  Tensor repeated(Index count) const { return {data, dtype, count, cols, 0}; }

  // The leading elements, in another shape.
  Tensor reshaped(Index new_rows, Index new_cols) const {
    assert(dense() && new_rows * new_cols <= size());
    return {data, dtype, new_rows, new_cols};
  }
};

}  // namespace vit
