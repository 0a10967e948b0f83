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
  constexpr float kLog2E = std::numbers::log2e_v<float>;
  const Index cols = op.x.cols;
  Row input(op.x, rows.begin);
  Row output(op.y, rows.begin);
  for (Index left = rows.size(); left > 0; --left, input.next(), output.next()) {
    for_lanes(cols, [&](auto d, Index i) HWY_ATTR {
      const auto one = hn::Set(d, 1.0F);
      const auto x = input.load(d, i);
      auto tail = one;     // F(-|x|)
      auto density = one;  // F'(x)
      if constexpr (form == GeluForm::erf) {
        // Abramowitz and Stegun 26.2.17, within 7.5e-8. The density is 2^(log2(1 / sqrt(2 pi)) - x^2 log2(e) / 2).
        const auto t = one / hn::MulAdd(hn::Abs(x), hn::Set(d, 0.2316419F), one);
        density = exp2(d, polynomial(d, x * x, -1.32574806F, -kLog2E / 2));
        tail = density * t * polynomial(d, t, 0.319381530F, -0.356563782F, 1.781477937F, -1.821255978F, 1.330274429F);
      } else {
        // (1 + tanh z) / 2 is the logistic function of 2z, and 2z = x (a + b x^2).
        constexpr float a = 2 * 0.79788456F;
        constexpr float b = a * 0.044715F;
        const auto odds = exp2(d, hn::Abs(x) * polynomial(d, x * x, -a * kLog2E, -b * kLog2E));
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
HWY_EXPORT(gelu_backward);
HWY_EXPORT(column_sum);
HWY_EXPORT(gelu);

const char* simd_target() { return HWY_DYNAMIC_DISPATCH(simd_target)(); }
void copy(const Copy& op, Range rows) { HWY_DYNAMIC_DISPATCH(copy)(op, rows); }
void gelu_backward(const GeluBackward& op, Range rows) { HWY_DYNAMIC_DISPATCH(gelu_backward)(op, rows); }
void column_sum(const Tensor& x, Range rows, float* sums) { HWY_DYNAMIC_DISPATCH(column_sum)(x, rows, sums); }
void gelu(const Gelu& op, Range rows) { HWY_DYNAMIC_DISPATCH(gelu)(op, rows); }

}  // namespace vit::cpu
#endif
