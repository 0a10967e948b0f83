// Products of matrices that fit in the first cache levels: attention's, and the pieces of a large product.
#if defined(VIT_SMALL_PRODUCT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef VIT_SMALL_PRODUCT_INL
#undef VIT_SMALL_PRODUCT_INL
#else
#define VIT_SMALL_PRODUCT_INL
#endif

#include "kernels/cpu/prefetcher.hpp"
#include "kernels/cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace vit::cpu::HWY_NAMESPACE {

// A tile's running sums and one term's operands must fit the vector registers: AVX-512 has 32, and AVX2 has 16.
inline constexpr bool kManyRegisters = kLanes >= 16;

// out = a b + bias, in f32. The rows of b and out are whole vectors; a is read by the element, so it may be transposed.
struct SmallProduct {
  Tensor a;
  Tensor b;
  Tensor out;
  Prefetcher& ahead;
  bool accumulate = false;
  const float* bias = nullptr;
};

// Left to choose among x86's three forms of this instruction, GCC passes the sums from register to register, which
// costs a tenth of the speed.
HWY_INLINE void multiply_add(Vec a, Vec b, Vec& sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
#else
  sum = hn::MulAdd(a, b, sum);
#endif
}

// Keeps a tile of the result in registers while it walks the inner dimension.
template <bool kTransposed, int kRows, int kVectors>
HWY_INLINE void multiply_tile(const SmallProduct& p, Index row, Index col, Prefetcher& ahead) {
  constexpr int kTile = kRows * kVectors;
  constexpr int kTermsPerStep = kManyRegisters ? 4 : 8;
  const Wide d;
  const Index row_step = kTransposed ? 1 : p.a.stride;
  const float* a = reinterpret_cast<const float*>(p.a.data) + row * row_step;
  const float* b = reinterpret_cast<const float*>(p.b.data) + col;
  Vec sums[kTile];  // NOLINT(modernize-avoid-c-arrays): std::array's members lack the target's attributes
#pragma GCC unroll 25
  for (int t = 0; t < kTile; ++t)
    sums[t] = p.bias != nullptr ? hn::LoadU(d, p.bias + col + t % kVectors * kLanes) : hn::Zero(d);

  const auto add_term = [&]() HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 25
    for (int t = 0; t < kTile; ++t)
      multiply_add(hn::Set(d, a[t / kVectors * row_step]), hn::LoadU(d, b + t % kVectors * kLanes), sums[t]);
    a += kTransposed ? p.a.stride : 1;
    b += p.b.stride;
  };
  Index left = p.b.rows;
  for (; left >= kTermsPerStep; left -= kTermsPerStep) {
    ahead.step();
#pragma GCC unroll 8
    for (int k = 0; k < kTermsPerStep; ++k) add_term();
  }
#pragma GCC unroll 1
  for (; left > 0; --left) add_term();

  const bool accumulate = p.accumulate;
  const Index out_stride = p.out.stride;
  float* out = reinterpret_cast<float*>(p.out.data) + row * out_stride + col;
#pragma GCC unroll 25
  for (int t = 0; t < kTile; ++t) {
    float* target = out + t / kVectors * out_stride + t % kVectors * kLanes;
    hn::StoreU(accumulate ? sums[t] + hn::LoadU(d, target) : sums[t], d, target);
  }
}

template <bool kTransposed, int kRows, int kVectors>
HWY_NOINLINE void multiply_strip(const SmallProduct& p, Index row, Index col) {
  Prefetcher ahead = p.ahead;
  for (; row + kRows <= p.out.rows; row += kRows) multiply_tile<kTransposed, kRows, kVectors>(p, row, col, ahead);
  p.ahead = ahead;
  if constexpr (kRows > 1) {
    if (row < p.out.rows) multiply_strip<kTransposed, kRows - 1, kVectors>(p, row, col);
  }
}

// In strips that are as wide as the registers allow, and alike, since a narrow one needs more loads for each sum.
template <bool kTransposed>
void multiply_small(const SmallProduct& p) {
  constexpr Index kWidest = kManyRegisters ? 5 : 3;
  for (Index col = 0; col < p.out.cols;) {
    const Index left = (p.out.cols - col) / kLanes;
    const Index vectors = ceil_div(left, ceil_div(left, kWidest));
    if constexpr (kManyRegisters) {
      if (vectors == 5) multiply_strip<kTransposed, 5, 5>(p, 0, col);
      if (vectors == 4) multiply_strip<kTransposed, 6, 4>(p, 0, col);
    }
    if (vectors == 3) multiply_strip<kTransposed, kManyRegisters ? 6 : 4, 3>(p, 0, col);
    if (vectors == 2) multiply_strip<kTransposed, 6, 2>(p, 0, col);
    if (vectors == 1) multiply_strip<kTransposed, 8, 1>(p, 0, col);
    col += vectors * kLanes;
  }
}

}  // namespace vit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
