// The matmuls' inner loop.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/tiles.cpp"
#include <hwy/foreach_target.h>  // compiles the rest of this file once for each instruction set

#include "kernels/cpu/simd-inl.hpp"
#include "kernels/cpu/tiles.hpp"

HWY_BEFORE_NAMESPACE();
namespace vit::cpu::HWY_NAMESPACE {
namespace {

// A tile's running sums and one term's operands must fit the vector registers: AVX-512 has 32, and AVX2 has 16.
constexpr bool kManyRegisters = kLanes >= 16;

Index vector_width() { return kLanes; }
Index strip_width() { return (kManyRegisters ? 4 : 2) * kLanes; }

// Left to choose among x86's three forms of the f32 instruction, GCC passes the sums from register to register, which
// costs a tenth of the speed.
template <DType kWord>
HWY_INLINE void multiply_add(Vec a, Vec b, Vec& sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  if constexpr (kWord == DType::bf16) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  } else {
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  }
#else
  sum = hn::MulAdd(a, b, sum);
#endif
}

// Keeps kRows x kVectors vectors of the result in registers while it walks the inner dimension.
template <DType kWord, bool kTransposed, int kRows, int kVectors>
class Tile {
 public:
  HWY_INLINE Tile(const TileMatMul& op, Index row, Index col, Prefetcher& ahead) : row_(row), col_(col) {
    const Wide d;
#pragma GCC unroll 25
    for (int t = 0; t < kSums; ++t)
      sums_[t] = op.bias != nullptr ? hn::LoadU(d, op.bias + col + t % kVectors * kLanes) : hn::Zero(d);
    add_terms(op, ahead);
    if (op.plus.given()) with<float>(op.plus, [](Vec& sum, float* at) HWY_ATTR { sum = sum + load(at); });
    if (op.times.given()) with<Element>(op.times, [](Vec& sum, Element* at) HWY_ATTR { sum = sum * load(at); });
    if (kWord == DType::f32 || op.out.dtype == DType::f32) {
      with<float>(op.out, [](Vec& sum, float* at) HWY_ATTR { hn::StoreU(sum, Wide{}, at); });
    } else {
      with<std::uint16_t>(op.out, [](Vec& sum, std::uint16_t* at) HWY_ATTR { store_bf16_natively(Wide{}, sum, at); });
    }
  }

 private:
  using Element = std::conditional_t<kWord == DType::f32, float, std::uint16_t>;
  static constexpr int kSums = kRows * kVectors;
  static constexpr int kTermsPerStep = kManyRegisters ? 4 : 8;  // of the prefetcher

  static HWY_INLINE Vec load(const float* at) { return hn::LoadU(Wide{}, at); }
  static HWY_INLINE Vec load(const std::uint16_t* at) { return load_bf16(Wide{}, at); }

  HWY_INLINE void add_terms(const TileMatMul& op, Prefetcher& ahead) {
    const Index a_row = kTransposed ? 1 : op.a.stride;
    const Index a_term = kTransposed ? op.a.stride : 1;
    const Index b_term = op.b.stride;
    const float* a = reinterpret_cast<const float*>(op.a.data) + row_ * a_row;
    const float* b = reinterpret_cast<const float*>(op.b.data) + col_;
    const auto add_term = [&]() HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 25
      for (int t = 0; t < kSums; ++t)
        multiply_add<kWord>(hn::Set(Wide{}, a[t / kVectors * a_row]), load(b + t % kVectors * kLanes), sums_[t]);
      a += a_term;
      b += b_term;
    };
    Index left = op.b.rows;
    for (; left >= kTermsPerStep; left -= kTermsPerStep) {
      ahead.step();
#pragma GCC unroll 8
      for (int k = 0; k < kTermsPerStep; ++k) add_term();
    }
#pragma GCC unroll 1
    for (; left > 0; --left) add_term();
  }

  // Calls use(sum, its place in `tensor`) for each sum.
  template <class T, class Use>
  HWY_INLINE void with(const Tensor& tensor, const Use& use) {
    const Index stride = tensor.stride;
    T* at = reinterpret_cast<T*>(tensor.data) + row_ * stride + col_;
#pragma GCC unroll 25
    for (int t = 0; t < kSums; ++t) {
      use(sums_[t], at + t % kVectors * kLanes);
      if (t % kVectors == kVectors - 1) at += stride;
    }
  }

  Index row_;
  Index col_;
  Vec sums_[kSums];  // NOLINT(modernize-avoid-c-arrays): std::array's members lack the target's attributes
};

// Covers the rows from `row` on with as few tiles as it can, and as much alike: a low tile waits for its own sums.
template <DType kWord, bool kTransposed, int kRows, int kVectors>
HWY_NOINLINE void multiply_strip(const TileMatMul& op, Index row, Index col) {
  const Index left = op.out.rows - row;
  Prefetcher ahead = op.ahead;
  for (Index full = left - ceil_div(left, kRows) * (kRows - 1); full > 0; --full, row += kRows)
    Tile<kWord, kTransposed, kRows, kVectors>(op, row, col, ahead);
  op.ahead = ahead;
  if constexpr (kRows > 1) {
    if (row < op.out.rows) multiply_strip<kWord, kTransposed, kRows - 1, kVectors>(op, row, col);
  }
}

// In strips that are as wide as the registers allow, and alike, since a narrow one needs more loads for each sum.
template <DType kWord, bool kTransposed>
void multiply_strips(const TileMatMul& op) {
  constexpr Index kWidest = kManyRegisters ? 5 : 3;
  for (Index col = 0; col < op.out.cols;) {
    const Index left = (op.out.cols - col) / kLanes;
    const Index vectors = left <= kWidest ? left : ceil_div(left, ceil_div(left, kWidest));
    if constexpr (kManyRegisters) {
      if (vectors == 5) multiply_strip<kWord, kTransposed, 5, 5>(op, 0, col);
      if (vectors == 4) multiply_strip<kWord, kTransposed, 6, 4>(op, 0, col);
    }
    if (vectors == 3) multiply_strip<kWord, kTransposed, kManyRegisters ? 6 : 4, 3>(op, 0, col);
    if (vectors == 2) multiply_strip<kWord, kTransposed, kManyRegisters ? 8 : 6, 2>(op, 0, col);
    if (vectors == 1) multiply_strip<kWord, kTransposed, 8, 1>(op, 0, col);
    col += vectors * kLanes;
  }
}

constexpr DType kPairs = kAvx512 ? DType::bf16 : DType::f32;  // no other target is given words of bf16

void multiply_tiles(const TileMatMul& op) {
  if (op.word == DType::bf16)
    return op.transpose_a ? multiply_strips<kPairs, true>(op) : multiply_strips<kPairs, false>(op);
  op.transpose_a ? multiply_strips<DType::f32, true>(op) : multiply_strips<DType::f32, false>(op);
}

template <DType kWord>
HWY_NOINLINE void dot_rows(const Tensor& a, const Tensor& row, const Tensor& out) {
  const Wide d;
  const float* left = a.row(0);
  const float* right = row.row(0);
  float* target = out.row(0);
  for (Index rows = a.rows, words = a.cols, in = a.stride, step = out.stride; rows > 0;
       --rows, left += in, target += step) {
    Vec sum = hn::Zero(d);
    for (Index i = 0; i < words; i += kLanes) multiply_add<kWord>(hn::LoadU(d, left + i), hn::LoadU(d, right + i), sum);
    hn::StoreU(hn::SumOfLanes(d, sum), d, target);
  }
}

void multiply_by_row(DType word, const Tensor& a, const Tensor& row, const Tensor& out) {
  if (word == DType::bf16) return dot_rows<kPairs>(a, row, out);
  dot_rows<DType::f32>(a, row, out);
}

}  // namespace
}  // namespace vit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vit::cpu {

HWY_EXPORT(vector_width);
HWY_EXPORT(strip_width);
HWY_EXPORT(multiply_tiles);
HWY_EXPORT(multiply_by_row);

Index vector_width() { return HWY_DYNAMIC_DISPATCH(vector_width)(); }
Index strip_width() { return HWY_DYNAMIC_DISPATCH(strip_width)(); }
void multiply_tiles(const TileMatMul& op) { HWY_DYNAMIC_DISPATCH(multiply_tiles)(op); }
void multiply_by_row(DType word, const Tensor& a, const Tensor& row, const Tensor& out) {
  HWY_DYNAMIC_DISPATCH(multiply_by_row)(word, a, row, out);
}

// On a CPU with AMX, the dot product is reported to be slower than f32.
DType word_type(DType operands) {
  const bool pairs = operands == DType::bf16 && vector_width() == 16 && has_avx512_bf16() && !has_amx();
  return pairs ? DType::bf16 : DType::f32;
}

}  // namespace vit::cpu
#endif
