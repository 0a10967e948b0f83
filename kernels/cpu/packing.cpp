// Lays operands out as the words that tiles multiply.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/packing.cpp"
#include <hwy/foreach_target.h>  // compiles the rest of this file once for each instruction set

#include "kernels/cpu/simd-inl.hpp"
#include "kernels/cpu/tiles.hpp"

HWY_BEFORE_NAMESPACE();
namespace vit::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE void clear_padding(const Tensor& to, Index cols) {
  if (cols % kLanes == 0) return;
  Row last(to.col_range({cols / kLanes * kLanes, to.cols}), 0);
  for (Index left = to.rows; left > 0; --left, last.next()) last.store(Wide{}, 0, hn::Zero(Wide{}));
}

void widen(const Tensor& from, const Tensor& to) {
  const Index cols = from.cols;
  Row source(from, 0);
  float* target = to.row(0);
  for (Index left = from.rows, stride = to.stride; left > 0; --left, source.next(), target += stride)
    for_lanes(cols, [&](auto d, Index i) HWY_ATTR { hn::StoreU(source.load(d, i), d, target + i); });
}

// Each word takes its low half from an even row, and its high half from the next.
void interleave(const Tensor& from, const Tensor& to) {
  const Index rows = from.rows;
  const Index cols = from.cols;
  const Index in = from.stride;
  const auto* even = from.row<std::uint16_t>(0);
  auto* target = to.row<std::int32_t>(0);
  for (Index r = 0, out = to.stride; r < rows; r += 2, even += 2 * in, target += out) {
    for_lanes(cols, [&](auto d, Index i) HWY_ATTR {
      const auto low = load_halves(d, even + i);
      hn::StoreU(r + 1 < rows ? low | hn::ShiftLeft<16>(load_halves(d, even + in + i)) : low,
                 hn::RebindToSigned<decltype(d)>{}, target + i);
    });
  }
}

void pack(const Tensor& from, DType word, const Tensor& to) {
  clear_padding(to, from.cols);
  word == DType::bf16 ? interleave(from, to) : widen(from, to);
}

Tensor copy_as_words(const Tensor& from, DType word, Workspace& home) {
  const Index words = words_for(from.cols, word);
  const Tensor copy = home.matrix(from.rows, round_up(words, kLanes));
  clear_padding(copy, from.cols % 2 == 1 && word == DType::bf16 ? copy.cols - 1 : words);
  if (word == DType::f32) {
    widen(from, copy);
  } else {
    for (Index r = 0; r < from.rows; ++r) std::memcpy(copy.row(r), from.row(r), from.cols * size_of(word));
  }
  return copy.col_range({0, words});
}

Tensor words_along_rows(const Tensor& from, DType word, Workspace& home) {
  if (from.dtype != word) return copy_as_words(from, word, home);
  if (word == DType::f32) return from;
  const bool whole = from.cols % 2 == 0 && from.stride % 2 == 0 && reinterpret_cast<std::uintptr_t>(from.data) % 4 == 0;
  return whole ? Tensor{from.data, DType::f32, from.rows, from.cols / 2, from.stride / 2}
               : copy_as_words(from, word, home);
}

// Taking the even lanes and then the odd ones rotates the bits of an element's index by one. After log2(kLanes) such
// rounds, its row and its column have changed places.
HWY_INLINE void transpose_square(const float* from, Index in, Index rows, float* to, Index out, Index cols) {
  const Wide d;
  Vec square[kLanes];  // NOLINT(modernize-avoid-c-arrays): std::array's members lack the target's attributes
#pragma GCC unroll 16
  for (Index r = 0; r < kLanes; ++r) square[r] = r < rows ? hn::LoadU(d, from + r * in) : hn::Zero(d);
#if HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
  for (Index done = 1; done < kLanes; done *= 2) {
    Vec next[kLanes];  // NOLINT(modernize-avoid-c-arrays)
#pragma GCC unroll 8
    for (Index r = 0; r < kLanes / 2; ++r) {
      next[r] = hn::ConcatEven(d, square[2 * r + 1], square[2 * r]);
      next[kLanes / 2 + r] = hn::ConcatOdd(d, square[2 * r + 1], square[2 * r]);
    }
#pragma GCC unroll 16
    for (Index r = 0; r < kLanes; ++r) square[r] = next[r];
  }
#endif
#pragma GCC unroll 16
  for (Index c = 0; c < kLanes; ++c) {
    if (c < cols) hn::StoreU(square[c], d, to + c * out);
  }
}

void pack_transposed(const Tensor& from, DType word, const Tensor& to) {
  static thread_local Workspace workspace;
  const bool whole_vectors = words_for(from.cols, word) % kLanes == 0;
  const Tensor words =
      whole_vectors ? cpu::words_along_rows(from, word, workspace) : copy_as_words(from, word, workspace);
  const float* source = words.row(0);
  float* target = to.row(0);
  const Index in = words.stride;
  const Index out = to.stride;
  for (Index r = 0; r < words.rows; r += kLanes) {
    for (Index c = 0; c < words.cols; c += kLanes)
      transpose_square(source + r * in + c, in, words.rows - r, target + c * out + r, out, words.cols - c);
  }
}

}  // namespace
}  // namespace vit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vit::cpu {

HWY_EXPORT(words_along_rows);
HWY_EXPORT(pack);
HWY_EXPORT(pack_transposed);

Tensor words_along_rows(const Tensor& from, DType word, Workspace& home) {
  return HWY_DYNAMIC_DISPATCH(words_along_rows)(from, word, home);
}
void pack(const Tensor& from, DType word, const Tensor& to) { HWY_DYNAMIC_DISPATCH(pack)(from, word, to); }
void pack_transposed(const Tensor& from, DType word, const Tensor& to) {
  HWY_DYNAMIC_DISPATCH(pack_transposed)(from, word, to);
}

}  // namespace vit::cpu
#endif
