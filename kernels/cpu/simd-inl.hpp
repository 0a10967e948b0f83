// What the vector kernels share. Highway compiles this once for each instruction set, so its guard toggles.
#if defined(VIT_SIMD_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef VIT_SIMD_INL
#undef VIT_SIMD_INL
#else
#define VIT_SIMD_INL
#endif

#include <hwy/highway.h>

#include <cstring>
#include <numbers>

#include "kernels/cpu/half-inl.hpp"
#include "kernels/cpu/instruction_sets.hpp"
#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/memory.hpp"

HWY_BEFORE_NAMESPACE();
namespace vit::cpu::HWY_NAMESPACE {

using Wide = hn::ScalableTag<float>;
using Single = hn::CappedTag<float, 1>;
using Vec = hn::Vec<Wide>;
inline constexpr Index kLanes = hn::MaxLanes(Wide{});
inline constexpr bool kAvx512 = HWY_ARCH_X86 != 0 && kLanes == 16;
inline const bool kHasAvx512Bf16 = has_avx512_bf16();

// Calls body(d, i) on whole vectors, then on each element that is left.
template <class Body>
HWY_INLINE void for_lanes(Index count, const Body& body) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) body(Wide{}, i);
  for (; i < count; ++i) body(Single{}, i);
}

HWY_INLINE float sum_of(Vec v) { return hn::GetLane(hn::SumOfLanes(Wide{}, v)); }

// The sum of term(d, i) over the same elements. Two running sums hide the latency of an addition.
template <class Term>
HWY_INLINE float sum_lanes(Index count, const Term& term) {
  Vec even = hn::Zero(Wide{});
  Vec odd = even;
  Index i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    even = even + term(Wide{}, i);
    odd = odd + term(Wide{}, i + kLanes);
  }
  if (i + kLanes <= count) {
    even = even + term(Wide{}, i);
    i += kLanes;
  }
  float sum = sum_of(even + odd);
  for (; i < count; ++i) sum += hn::GetLane(term(Single{}, i));
  return sum;
}

// A row of f32, bf16 or f16, read and written as f32. The test of its type never changes within a loop, so it is free.
class Row {
 public:
  HWY_INLINE Row(const Tensor& tensor, Index row)
      : data_(tensor.row<std::byte>(row)), pitch_(tensor.stride * size_of(tensor.dtype)), dtype_(tensor.dtype) {}

  HWY_INLINE bool given() const { return data_ != nullptr; }
  HWY_INLINE void next() { data_ += pitch_; }
  HWY_INLINE void prefetch(Index rows_ahead, Index i) const {
    __builtin_prefetch(data_ + rows_ahead * pitch_ + i * (dtype_ == DType::f32 ? 4 : 2));
  }

  template <class D>
  HWY_INLINE hn::Vec<D> load(D d, Index i) const {
    if (dtype_ == DType::f32) return hn::LoadU(d, reinterpret_cast<const float*>(data_) + i);
    const auto* from = reinterpret_cast<const std::uint16_t*>(data_) + i;
    return HWY_LIKELY(dtype_ == DType::bf16) ? load_bf16(d, from) : load_f16(d, from);
  }

  template <class D>
  HWY_INLINE void store(D d, Index i, hn::Vec<D> value) const {
    if (dtype_ == DType::f32) return hn::StoreU(value, d, reinterpret_cast<float*>(data_) + i);
    auto* to = reinterpret_cast<std::uint16_t*>(data_) + i;
    if (HWY_LIKELY(native_)) return store_bf16_natively(d, value, to);
    dtype_ == DType::bf16 ? store_bf16(d, value, to) : store_f16(d, value, to);
  }

 private:
  std::byte* data_;
  Index pitch_;
  DType dtype_;
  bool native_ = kAvx512 && dtype_ == DType::bf16 && kHasAvx512Bf16;
};

// c0 + c1 x + x^2 (c2 + c3 x + ...), whose chain of dependent steps is half as long as Horner's.
template <class D, class... Rest>
HWY_INLINE hn::Vec<D> polynomial(D d, hn::Vec<D> x, float c0, float c1, Rest... rest) {
  const auto low = hn::MulAdd(x, hn::Set(d, c1), hn::Set(d, c0));
  if constexpr (sizeof...(rest) == 0) {
    return low;
  } else if constexpr (sizeof...(rest) == 1) {
    return hn::MulAdd(hn::Set(d, rest...), x * x, low);
  } else {
    return hn::MulAdd(polynomial(d, x, rest...), x * x, low);
  }
}

// 2^x for x up to 127, within 3e-7 of its value. Unlike Highway's exponential it passes NaN on, so that a diverged run
// shows, and it is zero below -92, which keeps the matmuls that follow clear of slow subnormal numbers.
template <class D>
HWY_INLINE hn::Vec<D> exp2(D d, hn::Vec<D> x) {
  const auto of_fraction = [&](hn::Vec<D> fraction) HWY_ATTR {  // a minimax fit between 0 and 1
    // NOLINTNEXTLINE(modernize-use-std-numbers): the fit moves its linear term away from ln 2
    return polynomial(d, fraction, 1.0F, 0.693151295F, 0.240164444F, 0.055799935F, 0.00901699997F, 0.00186714449F);
  };
  const auto tiny = x < hn::Set(d, -92.0F);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if constexpr (std::is_same_v<D, Wide>) {  // AVX-512 has instructions for the fraction, and for 2^floor(x) times y
    const Vec fraction{_mm512_reduce_ps(x.raw, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)};
    return Vec{_mm512_maskz_scalef_ps(hn::Not(tiny).raw, of_fraction(fraction).raw, x.raw)};
  }
#endif
  const auto whole = hn::Floor(x);
  const auto biased = hn::BitCast(hn::RebindToUnsigned<D>{}, whole + hn::Set(d, 0x1.8p23F + 127));  // in the low bits
  return hn::IfThenZeroElse(tiny, of_fraction(x - whole) * hn::BitCast(d, hn::ShiftLeft<23>(biased)));
}

template <class D>
HWY_INLINE hn::Vec<D> exp(D d, hn::Vec<D> x) {
  return exp2(d, x * hn::Set(d, std::numbers::log2e_v<float>));
}

// Writes random.draw(step, first + i) for at least `count` values of i, and up to a vector more.
HWY_INLINE void draw_many(RandomStream random, std::uint32_t step, Index first, Index count, std::uint64_t* out) {
#if HWY_TARGET == HWY_SCALAR
  for (Index i = 0; i < count; ++i) std::memcpy(out + 2 * i, random.draw(step, first + i).data(), sizeof(RandomWords));
#else
  // Philox, with each word in the low half of a lane. MulEven ignores the high half, so it is never cleared.
  const hn::ScalableTag<std::uint64_t> wide;
  const hn::Repartition<std::uint32_t, decltype(wide)> words;
  for (Index i = 0; i < count; i += kLanes / 2) {
    auto a = hn::Iota(wide, first + i);
    auto b = hn::ShiftRight<32>(a);
    auto c = hn::Set(wide, step);
    auto d = hn::Set(wide, random.layer << 8U | static_cast<std::uint32_t>(random.purpose));
#pragma GCC unroll 10
    for (std::uint64_t round = 0; round < 10; ++round) {
      const auto one = hn::MulEven(hn::BitCast(words, a), hn::Set(words, 0xD2511F53U));
      const auto two = hn::MulEven(hn::BitCast(words, c), hn::Set(words, 0xCD9E8D57U));
      a = hn::ShiftRight<32>(two) ^ (b ^ hn::Set(wide, random.seed + round * 0x9E3779B9U));
      c = hn::ShiftRight<32>(one) ^ (d ^ hn::Set(wide, (random.seed >> 32U) + round * 0xBB67AE85U));
      b = two;
      d = one;
    }
    const auto low = hn::Set(wide, 0xFFFFFFFFU);
    hn::StoreInterleaved2((a & low) | hn::ShiftLeft<32>(b), (c & low) | hn::ShiftLeft<32>(d), wide, out + 2 * i);
  }
#endif
}

// The dropout factors of consecutive global elements. A thread holds one mask at a time.
class Mask {
 public:
  Mask(const Dropout& dropout, Index first, Index count)
      : threshold_(dropout.threshold()), scale_(1 / (1 - dropout.probability)) {
    if (!dropout.active()) return;
    constexpr Index kPerDraw = 8;
    static thread_local Workspace workspace;
    const Index draws = ceil_div(first % kPerDraw + count, kPerDraw);
    auto* words = workspace.reserve<std::uint64_t>(2 * draws + kLanes);
    draw_many(dropout.random, dropout.state->step, first / kPerDraw, draws, words);
    draws_ = reinterpret_cast<const std::uint16_t*>(words) + first % kPerDraw;
  }

  template <class D>
  HWY_INLINE hn::Vec<D> apply(D d, Index i, hn::Vec<D> value) const {
    if (draws_ == nullptr) return value;
    const hn::RebindToSigned<D> integers;
    const auto draw = hn::PromoteTo(integers, hn::LoadU(hn::Rebind<std::uint16_t, D>{}, draws_ + i));
    return hn::IfThenZeroElse(hn::RebindMask(d, draw < hn::Set(integers, threshold_)), value * hn::Set(d, scale_));
  }

 private:
  const std::uint16_t* draws_ = nullptr;
  std::int32_t threshold_;
  float scale_;
};

}  // namespace vit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
