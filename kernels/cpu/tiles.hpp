// Matmuls of operands that fit in the first cache levels: attention's, and the pieces of a large matmul.
//
// Their operands are made of 32-bit words. A word is one f32, or two bf16 that are neighbours along the inner
// dimension. One instruction multiplies words of either kind and adds the result to f32 sums, so one routine serves
// both. A tensor of words is labelled f32, whichever kind it holds.
#pragma once

#include "kernels/cpu/memory.hpp"
#include "kernels/cpu/prefetcher.hpp"

namespace vit::cpu {

// What the words hold when operands of this type are multiplied: bf16 if this CPU's dot product is faster than its
// f32 arithmetic, and otherwise f32, in which the product of two 16-bit numbers is exact.
DType word_type(DType operands);

constexpr Index words_for(Index elements, DType word) { return word == DType::bf16 ? ceil_div(elements, 2) : elements; }

Index vector_width();  // in words

// ---- Packing. Results are padded with zeros to whole words and vectors.

// [n, inner] as [n, words]. It is `from` itself if that holds whole words already, and otherwise a copy in `home`.
Tensor words_along_rows(const Tensor& from, DType word, Workspace& home);

// [inner, n] into [words, n].
void pack(const Tensor& from, DType word, const Tensor& to);

// [n, inner] into [words, n].
void pack_transposed(const Tensor& from, DType word, const Tensor& to);

// ---- Multiplying

inline constexpr Index kTileRows = 6;  // of the tile that is strip_width() wide
Index strip_width();

// out = (a b + bias + plus) x times. The rows of b, and of all that is shaped as `out`, are whole vectors.
struct TileMatMul {
  DType word;
  Tensor a;    // words
  Tensor b;    // words, with a row for each word of the inner dimension
  Tensor out;  // f32, or the words' type
  Prefetcher& ahead;
  bool transpose_a = false;
  const float* bias = nullptr;
  Tensor plus;   // optional, f32. It may be `out` itself
  Tensor times;  // optional, of the words' type
};

void multiply_tiles(const TileMatMul& op);

inline bool tiles_can_store(const Tensor& out, DType word) {
  return (out.dtype == DType::f32 || out.dtype == word) && out.cols % vector_width() == 0;
}

// Fills each row of `out`, which is one f32 vector, with that row of `a` times `row`. Those are whole vectors of words.
void multiply_by_row(DType word, const Tensor& a, const Tensor& row, const Tensor& out);

}  // namespace vit::cpu
