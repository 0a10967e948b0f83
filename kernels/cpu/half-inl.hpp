// Loads and stores of the 16-bit types, as f32. Stores round to nearest, ties to even,
// and overflow to infinity. Highway's own truncate on some instruction sets, and would hide an overflow.
#if defined(VIT_HALF_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef VIT_HALF_INL
#undef VIT_HALF_INL
#else
#define VIT_HALF_INL
#endif

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace vit::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class D>
using Bits = hn::Vec<hn::RebindToSigned<D>>;

template <class D>
HWY_INLINE Bits<D> load_halves(D /*d*/, const std::uint16_t* from) {
  return hn::PromoteTo(hn::RebindToSigned<D>{}, hn::LoadU(hn::Rebind<std::uint16_t, D>{}, from));
}

template <class D>
HWY_INLINE void store_halves(D /*d*/, Bits<D> bits, std::uint16_t* to) {
  const hn::Rebind<std::uint16_t, D> halves;
  hn::StoreU(hn::DemoteTo(halves, bits), halves, to);
}

template <class D>
HWY_INLINE hn::Vec<D> load_bf16(D d, const std::uint16_t* from) {
  return hn::BitCast(d, hn::ShiftLeft<16>(load_halves(d, from)));
}

template <class D>
HWY_INLINE void store_bf16(D d, hn::Vec<D> value, std::uint16_t* to) {
  const hn::RebindToUnsigned<D> words;
  const auto bits = hn::BitCast(words, value);
  const auto rounded = bits + hn::Set(words, 0x7FFF) + (hn::ShiftRight<16>(bits) & hn::Set(words, 1));
  const auto number = hn::RebindMask(words, value == value);  // NOLINT(misc-redundant-expression): not for NaN
  const auto high = hn::ShiftRight<16>(hn::IfThenElse(number, rounded, hn::Set(words, 0x7FC00000)));
  store_halves(d, hn::BitCast(hn::RebindToSigned<D>{}, high), to);
}

// Only where has_avx512_bf16(). Unlike store_bf16, the instruction takes subnormal numbers for zero, as the dot product
// does anyway.
template <class D>
HWY_INLINE void store_bf16_natively(D d, hn::Vec<D> value, std::uint16_t* to) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  const hn::Rebind<std::uint16_t, D> halves;
  auto rounded = hn::Zero(halves);
  // Volatile, or the compiler may run it before the test of whether the CPU has it.
  asm volatile("vcvtneps2bf16 %1, %0" : "=v"(rounded.raw) : "v"(value.raw));
  hn::StoreU(rounded, halves, to);
  static_cast<void>(d);
#else
  store_bf16(d, value, to);
#endif
}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

template <class D>
HWY_INLINE hn::Vec<D> load_f16(D d, const std::uint16_t* from) {
  return hn::PromoteTo(d, hn::LoadU(hn::Rebind<hwy::float16_t, D>{}, reinterpret_cast<const hwy::float16_t*>(from)));
}

template <class D>
HWY_INLINE void store_f16(D /*d*/, hn::Vec<D> value, std::uint16_t* to) {
  const hn::Rebind<hwy::float16_t, D> halves;
  hn::StoreU(hn::DemoteTo(halves, value), halves, reinterpret_cast<hwy::float16_t*>(to));
}

#else

template <class D>
HWY_INLINE Bits<D> constant(D /*d*/, std::int32_t bits) {
  return hn::Set(hn::RebindToSigned<D>{}, bits);
}

template <int kDropped, class D>
HWY_INLINE Bits<D> round_off(D d, Bits<D> magnitude) {
  const auto odd = hn::And(hn::ShiftRight<kDropped>(magnitude), constant(d, 1));
  return hn::ShiftRight<kDropped>(magnitude + odd + constant(d, (1 << (kDropped - 1)) - 1));
}

template <class D>
HWY_INLINE Bits<D> sign_of(D d, hn::Vec<D> value) {
  return hn::And(hn::ShiftRight<16>(hn::BitCast(hn::RebindToSigned<D>{}, value)), constant(d, 0x8000));
}

constexpr std::int32_t kF16Rebias = (127 - 15) << 23;

template <class D>
HWY_INLINE hn::Vec<D> load_f16(D d, const std::uint16_t* from) {
  const auto bits = load_halves(d, from);
  const auto magnitude = hn::And(bits, constant(d, 0x7FFF));
  const auto rebias =
      hn::IfThenElse(magnitude < constant(d, 0x7C00), constant(d, kF16Rebias), constant(d, 2 * kF16Rebias));
  const auto subnormal = hn::BitCast(hn::RebindToSigned<D>{}, hn::ConvertTo(d, magnitude) * hn::Set(d, 0x1p-24F));
  const auto wide = hn::IfThenElse(magnitude < constant(d, 0x0400), subnormal, hn::ShiftLeft<13>(magnitude) + rebias);
  return hn::BitCast(d, hn::Or(wide, hn::ShiftLeft<16>(hn::Xor(bits, magnitude))));
}

template <class D>
HWY_INLINE void store_f16(D d, hn::Vec<D> value, std::uint16_t* to) {
  const hn::RebindToSigned<D> integers;
  const auto magnitude = hn::BitCast(integers, hn::Abs(value));
  const auto normal = hn::Min(round_off<13>(d, magnitude - constant(d, kF16Rebias)), constant(d, 0x7C00));
  // The spacing of f32 at one half is that of f16's subnormal numbers, so this sum does their rounding.
  const auto subnormal = hn::BitCast(integers, hn::Abs(value) + hn::Set(d, 0.5F)) - constant(d, 0x3F000000);
  const auto number = hn::IfThenElse(magnitude < constant(d, 0x38800000), subnormal, normal);
  const auto nan = magnitude > constant(d, 0x7F800000);
  store_halves(d, hn::Or(sign_of(d, value), hn::IfThenElse(nan, constant(d, 0x7E00), number)), to);
}

#endif

}  // namespace vit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
