// Kernels that treat each element on its own.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/elementwise.cpp"
#include <hwy/foreach_target.h>  // compiles the rest of this file once for each instruction set

#include "kernels/cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace vit::cpu::HWY_NAMESPACE {
namespace {

const char* simd_target() { return hwy::TargetName(HWY_TARGET); }

void copy(const Copy& op, Range rows) {
  for (Index r = rows.begin; r < rows.end; ++r) {
    const Row from(op.from, r);
    const Row plus(op.plus, r);
    const Row to(op.to, r);
    const Mask mask(op.dropout, op.dropout.active() ? op.window.row_start(r) : 0, op.to.cols);
    const float path = op.drop_path.active() ? path_factor(op, r) : 1;
    for_lanes(op.to.cols, [&](auto d, Index i) HWY_ATTR {
      const auto value = mask.apply(d, i, from.load(d, i) * hn::Set(d, path));
      to.store(d, i, plus.given() ? value + plus.load(d, i) : value);
    });
  }
}

// In blocks of 4 x 4, which every instruction set can shuffle within a register.
void transpose(const Tensor& from, const Tensor& to, Range rows) {
  const Index cols = from.cols;
  const Index in = from.stride;
  const Index out = to.stride;
  const float* source = from.row(0);
  float* target = to.row(0);
  const auto by_element = [&](Range some_rows, Index first_col) HWY_ATTR {
    for (Index r = some_rows.begin; r < some_rows.end; ++r) {
      for (Index c = first_col; c < cols; ++c) target[c * out + r] = source[r * in + c];
    }
  };
#if HWY_TARGET != HWY_SCALAR
  const hn::Full128<float> d;
  for (; rows.size() >= 4; rows.begin += 4) {
    Index c = 0;
    for (; c + 4 <= cols; c += 4) {
      const float* x = source + rows.begin * in + c;
      float* y = target + c * out + rows.begin;
      const auto low_even = hn::InterleaveLower(d, hn::LoadU(d, x), hn::LoadU(d, x + 2 * in));
      const auto high_even = hn::InterleaveUpper(d, hn::LoadU(d, x), hn::LoadU(d, x + 2 * in));
      const auto low_odd = hn::InterleaveLower(d, hn::LoadU(d, x + in), hn::LoadU(d, x + 3 * in));
      const auto high_odd = hn::InterleaveUpper(d, hn::LoadU(d, x + in), hn::LoadU(d, x + 3 * in));
      hn::StoreU(hn::InterleaveLower(d, low_even, low_odd), d, y);
      hn::StoreU(hn::InterleaveUpper(d, low_even, low_odd), d, y + out);
      hn::StoreU(hn::InterleaveLower(d, high_even, high_odd), d, y + 2 * out);
      hn::StoreU(hn::InterleaveUpper(d, high_even, high_odd), d, y + 3 * out);
    }
    by_element({rows.begin, rows.begin + 4}, c);
  }
#endif
  by_element(rows, 0);
}

void gelu_backward(const GeluBackward& op, Range rows) {
  for (Index r = rows.begin; r < rows.end; ++r) {
    const Row grad(op.grad, r);
    const Row derivative(op.saved, r);
    for_lanes(op.grad.cols,
              [&](auto d, Index i) HWY_ATTR { grad.store(d, i, grad.load(d, i) * derivative.load(d, i)); });
  }
}

void column_sum(const Tensor& x, Range rows, float* sums) {
  for (Index r = rows.begin; r < rows.end; ++r) {
    const Row row(x, r);
    for_lanes(x.cols,
              [&](auto d, Index i) HWY_ATTR { hn::StoreU(hn::LoadU(d, sums + i) + row.load(d, i), d, sums + i); });
  }
}

// Both forms are x F(x), for a distribution function F that is symmetric about 0.
template <GeluForm form>
void gelu_rows(const Gelu& op, Range rows) {
  for (Index r = rows.begin; r < rows.end; ++r) {
    const Row input(op.x, r);
    const Row output(op.y, r);
    for_lanes(op.x.cols, [&](auto d, Index i) HWY_ATTR {
      const auto one = hn::Set(d, 1.0F);
      const auto x = input.load(d, i);
      auto tail = one;     // F(-|x|)
      auto density = one;  // F'(x)
      if constexpr (form == GeluForm::erf) {
        // Abramowitz and Stegun 26.2.17, within 7.5e-8.
        const auto t = one / hn::MulAdd(hn::Abs(x), hn::Set(d, 0.2316419F), one);
        density = exp(d, x * x * hn::Set(d, -0.5F)) * hn::Set(d, 0.39894228F);
        tail = density * t * polynomial(d, t, 0.319381530F, -0.356563782F, 1.781477937F, -1.821255978F, 1.330274429F);
      } else {
        // (1 + tanh z) / 2 is the logistic function of 2z, and 2z = x (a + b x^2).
        constexpr float a = 2 * 0.79788456F;
        constexpr float b = a * 0.044715F;
        const auto odds = exp(d, hn::Abs(x) * polynomial(d, x * x, -a, -b));
        tail = odds / (one + odds);
        density = tail * (one - tail) * polynomial(d, x * x, a, 3 * b);
      }
      const auto share = hn::IfThenElse(x < hn::Zero(d), tail, one - tail);
      output.store(d, i, x * share);
      input.store(d, i, hn::MulAdd(x, density, share));
    });
  }
}

void gelu(const Gelu& op, Range rows) {
  op.form == GeluForm::erf ? gelu_rows<GeluForm::erf>(op, rows) : gelu_rows<GeluForm::tanh>(op, rows);
}

}  // namespace
}  // namespace vit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vit::cpu {

HWY_EXPORT(simd_target);
HWY_EXPORT(copy);
HWY_EXPORT(transpose);
HWY_EXPORT(gelu_backward);
HWY_EXPORT(column_sum);
HWY_EXPORT(gelu);

const char* simd_target() { return HWY_DYNAMIC_DISPATCH(simd_target)(); }
void copy(const Copy& op, Range rows) { HWY_DYNAMIC_DISPATCH(copy)(op, rows); }
void transpose(const Tensor& from, const Tensor& to, Range rows) { HWY_DYNAMIC_DISPATCH(transpose)(from, to, rows); }
void gelu_backward(const GeluBackward& op, Range rows) { HWY_DYNAMIC_DISPATCH(gelu_backward)(op, rows); }
void column_sum(const Tensor& x, Range rows, float* sums) { HWY_DYNAMIC_DISPATCH(column_sum)(x, rows, sums); }
void gelu(const Gelu& op, Range rows) { HWY_DYNAMIC_DISPATCH(gelu)(op, rows); }

}  // namespace vit::cpu
#endif
