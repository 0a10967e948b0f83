// Kernels that treat each element, or each pair of elements, on its own.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/elementwise.cpp"
#include <hwy/foreach_target.h>  // compiles the rest of this file once for each instruction set

#include <span>

#include "kernels/cpu/simd-inl.hpp"
#include "kernels/routing.hpp"

HWY_BEFORE_NAMESPACE();
namespace vit::cpu::HWY_NAMESPACE {
namespace {

const char* simd_target() { return hwy::TargetName(HWY_TARGET); }

void copy(const DropoutAdd& op, Range rows) {
  for (Index r = rows.begin; r < rows.end; ++r) {
    const Row from(op.from, r);
    const Row plus(op.plus, r);
    const Row to(op.to, r);
    const Mask mask(op.dropout, op.dropout.active() ? op.offset.row_start(r) : 0, op.to.cols);
    const float path = op.drop_path.active() ? path_factor(op, r) : 1;
    for_lanes(op.to.cols, [&](auto d, Index i) HWY_ATTR {
      const auto value = mask.apply(d, i, from.load(d, i) * hn::Set(d, path));
      to.store(d, i, plus.given() ? value + plus.load(d, i) : value);
    });
  }
}

void multiply_elements(const Multiply& op, Range rows) {
  const float factor = factor_of(op);
  for (Index r = rows.begin; r < rows.end; ++r) {
    const Row a(op.a, r);
    const Row b(op.b, r);
    const Row to(op.to, r);
    for_lanes(op.to.cols, [&](auto d, Index i) HWY_ATTR {
      const auto value = a.load(d, i) * hn::Set(d, factor);
      to.store(d, i, b.given() ? value * b.load(d, i) : value);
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

// Columns 2i and 2i + 1 of a row, for a vector of values of i.
template <class D>
HWY_INLINE void load_pairs(D d, const Row& row, Index i, hn::Vec<D>& even, hn::Vec<D>& odd) {
  const auto lanes = static_cast<Index>(hn::Lanes(d));
  std::array<float, 2 * kLanes> pairs;
  hn::StoreU(row.load(d, 2 * i), d, pairs.data());
  hn::StoreU(row.load(d, 2 * i + lanes), d, pairs.data() + lanes);
  hn::LoadInterleaved2(d, pairs.data(), even, odd);
}

template <class D>
HWY_INLINE void store_pairs(D d, const Row& row, Index i, hn::Vec<D> even, hn::Vec<D> odd) {
  const auto lanes = static_cast<Index>(hn::Lanes(d));
  std::array<float, 2 * kLanes> pairs;
  hn::StoreInterleaved2(even, odd, d, pairs.data());
  row.store(d, 2 * i, hn::LoadU(d, pairs.data()));
  row.store(d, 2 * i + lanes, hn::LoadU(d, pairs.data() + lanes));
}

// Calls body(d, i, gate, up, sigmoid(gate), the sigmoid's derivative) along a row of SwiGLU's input.
template <class Body>
HWY_INLINE void for_gates(const Tensor& x, Index r, const Body& body) {
  const Row row(x, r);
  for_lanes(x.cols / 2, [&](auto d, Index i) HWY_ATTR {
    const auto one = hn::Set(d, 1.0F);
    auto gate = one;
    auto up = one;
    load_pairs(d, row, i, gate, up);
    const auto odds = exp(d, hn::Neg(hn::Abs(gate)));  // which cannot overflow
    const auto tail = odds / (one + odds);
    body(d, i, gate, up, hn::IfThenElse(gate < hn::Zero(d), tail, one - tail), tail * (one - tail));
  });
}

void swiglu(const SwiGlu& op, Range rows) {
  for (Index r = rows.begin; r < rows.end; ++r) {
    const Row y(op.y, r);
    for_gates(op.x, r, [&](auto d, Index i, auto gate, auto up, auto sigmoid, auto /*derivative*/) HWY_ATTR {
      y.store(d, i, gate * sigmoid * up);
    });
  }
}

void swiglu_backward(const SwiGluBackward& op, Range rows) {
  for (Index r = rows.begin; r < rows.end; ++r) {
    const Row dy(op.dy, r);
    const Row dx(op.dx, r);
    for_gates(op.x, r, [&](auto d, Index i, auto gate, auto up, auto sigmoid, auto derivative) HWY_ATTR {
      const auto grad = dy.load(d, i);
      store_pairs(d, dx, i, grad * up * hn::MulAdd(gate, derivative, sigmoid), grad * gate * sigmoid);
    });
  }
}

void gated_swiglu(const GatedSwiGlu& op, Range rows) {
  for (Index r = rows.begin; r < rows.end; ++r) {
    const Row y(op.y, r);
    const float factor = route_of(op.routing, op.routing.pairs[r]).gate;
    for_gates(op.x, r, [&](auto d, Index i, auto gate, auto up, auto sigmoid, auto /*derivative*/) HWY_ATTR {
      y.store(d, i, gate * sigmoid * up * hn::Set(d, factor));
    });
  }
}

void gated_swiglu_backward(const GatedSwiGluBackward& op, Range rows) {
  const auto& [routing, x, activation] = op.forward;
  for (Index r = rows.begin; r < rows.end; ++r) {
    const Row y(activation, r);
    const Row dy(op.dy, r);
    const Row dx(x, r);
    const float factor = route_of(routing, routing.pairs[r]).gate;
    op.d_log_gates.row(0)[routing.pairs[r]] =
        sum_lanes(op.dy.cols, [&](auto d, Index i) HWY_ATTR { return y.load(d, i) * dy.load(d, i); });
    for_gates(x, r, [&](auto d, Index i, auto gate, auto up, auto sigmoid, auto derivative) HWY_ATTR {
      const auto grad = dy.load(d, i) * hn::Set(d, factor);
      store_pairs(d, dx, i, grad * up * hn::MulAdd(gate, derivative, sigmoid), grad * gate * sigmoid);
    });
  }
}

void combine(const Combine& op, Range tokens) {
  static thread_local Workspace workspace;
  const Tensor sums = workspace.matrix(1, op.tokens.cols);
  const Index k = op.routing.k();
  for (Index token = tokens.begin; token < tokens.end; ++token) {
    std::fill_n(sums.row(0), sums.cols, 0.0F);
    for (const Index place : std::span(op.routing.places + token * k, k)) {
      if (place >= 0) HWY_NAMESPACE::column_sum(op.sorted, {place, place + 1}, sums.row(0));
    }
    HWY_NAMESPACE::copy({.from = sums, .to = op.tokens.row_range({token, token + 1})}, {0, 1});
  }
}

void rope(const Rope& op, Range rows) {
  const Index half = op.angles.cols / 2;
  const Index key_heads = op.from.k.key_heads();
  const Index heads = op.heads();
  const float direction = op.inverse ? -1 : 1;
  for (Index r = rows.begin; r < rows.end; ++r) {
    const float* angles = op.angles.row(r % op.angles.rows);
    for (Index key_head = 0; key_head < key_heads; ++key_head) {
      for (Index head = 0; head < heads; ++head) {
        const Row from(head_of(op, op.from, r, key_head, head), 0);
        const Row to(head_of(op, op.to, r, key_head, head), 0);
        const bool turns = head <= op.group;
        for_lanes(half, [&](auto d, Index i) HWY_ATTR {
          const auto cosine = hn::LoadU(d, angles + i);
          const auto sine = hn::LoadU(d, angles + half + i) * hn::Set(d, direction);
          const auto low = from.load(d, i);
          const auto high = from.load(d, half + i);
          to.store(d, i, turns ? hn::MulSub(low, cosine, high * sine) : low);
          to.store(d, half + i, turns ? hn::MulAdd(high, cosine, low * sine) : high);
        });
      }
    }
  }
}

}  // namespace
}  // namespace vit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vit::cpu {

HWY_EXPORT(simd_target);
HWY_EXPORT(copy);
HWY_EXPORT(multiply_elements);
HWY_EXPORT(gelu_backward);
HWY_EXPORT(column_sum);
HWY_EXPORT(gelu);
HWY_EXPORT(swiglu);
HWY_EXPORT(swiglu_backward);
HWY_EXPORT(gated_swiglu);
HWY_EXPORT(gated_swiglu_backward);
HWY_EXPORT(combine);
HWY_EXPORT(rope);

const char* simd_target() { return HWY_DYNAMIC_DISPATCH(simd_target)(); }
void copy(const DropoutAdd& op, Range rows) { HWY_DYNAMIC_DISPATCH(copy)(op, rows); }
void multiply_elements(const Multiply& op, Range rows) { HWY_DYNAMIC_DISPATCH(multiply_elements)(op, rows); }
void gelu_backward(const GeluBackward& op, Range rows) { HWY_DYNAMIC_DISPATCH(gelu_backward)(op, rows); }
void column_sum(const Tensor& x, Range rows, float* sums) { HWY_DYNAMIC_DISPATCH(column_sum)(x, rows, sums); }
void gelu(const Gelu& op, Range rows) { HWY_DYNAMIC_DISPATCH(gelu)(op, rows); }
void swiglu(const SwiGlu& op, Range rows) { HWY_DYNAMIC_DISPATCH(swiglu)(op, rows); }
void swiglu_backward(const SwiGluBackward& op, Range rows) { HWY_DYNAMIC_DISPATCH(swiglu_backward)(op, rows); }
void gated_swiglu(const GatedSwiGlu& op, Range rows) { HWY_DYNAMIC_DISPATCH(gated_swiglu)(op, rows); }
void gated_swiglu_backward(const GatedSwiGluBackward& op, Range rows) {
  HWY_DYNAMIC_DISPATCH(gated_swiglu_backward)(op, rows);
}
void combine(const Combine& op, Range tokens) { HWY_DYNAMIC_DISPATCH(combine)(op, tokens); }
void rope(const Rope& op, Range rows) { HWY_DYNAMIC_DISPATCH(rope)(op, rows); }

}  // namespace vit::cpu
#endif
