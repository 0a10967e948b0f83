// The optimizers, each in one pass over its state.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/optimizer.cpp"
#include <hwy/foreach_target.h>  // compiles the rest of this file once for each instruction set

#include <cmath>

#include "kernels/cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace vit::cpu::HWY_NAMESPACE {
namespace {

double sum_squares(const Tensor& vector, Range elements) {
  constexpr Index kRun = 1024;  // short enough for f32 to add up without a visible error
  double sum = 0;
  for (Index first = elements.begin; first < elements.end; first += kRun) {
    const float* x = vector.row(0) + first;
    sum += sum_lanes(std::min(kRun, elements.end - first),
                     [&](auto d, Index i) HWY_ATTR { return hn::LoadU(d, x + i) * hn::LoadU(d, x + i); });
  }
  return sum;
}

// Replaces each weight by rule(d, i, weight, clipped gradient).
template <class Rule>
HWY_INLINE void apply(const Update& op, Range elements, const Rule& rule) {
  const float factor = gradient_factor(op);
  float* weight = op.weight.row(0);
  float* grad = op.grad.row(0);
  if (std::isnan(factor)) return std::fill(grad + elements.begin, grad + elements.end, 0.0F);
  const Row rounded(op.rounded, 0);
  const Row ema(op.ema, 0);
  const float pace = ema_rate(op);
  for_lanes(elements.size(), [&](auto d, Index offset) HWY_ATTR {
    const Index i = elements.begin + offset;
    const auto updated = rule(d, i, hn::LoadU(d, weight + i), hn::LoadU(d, grad + i) * hn::Set(d, factor));
    hn::StoreU(updated, d, weight + i);
    hn::StoreU(hn::Zero(d), d, grad + i);
    if (rounded.given()) rounded.store(d, i, updated);
    if (ema.given()) {
      const auto old = ema.load(d, i);
      ema.store(d, i, hn::MulAdd(updated - old, hn::Set(d, pace), old));
    }
  });
}

void adamw(const AdamW& op, Range elements) {
  const AdamRates rates = rates_of(op);
  const float eps = op.eps;
  float* means = op.mean.row(0);
  float* squares = op.square.row(0);
  apply(op.update, elements, [&](auto d, Index i, auto weight, auto grad) HWY_ATTR {
    auto mean = hn::LoadU(d, means + i);
    auto square = hn::LoadU(d, squares + i);
    mean = hn::MulAdd(grad - mean, hn::Set(d, rates.mean), mean);
    square = hn::MulAdd(grad * grad - square, hn::Set(d, rates.square), square);
    hn::StoreU(mean, d, means + i);
    hn::StoreU(square, d, squares + i);
    const auto direction = mean / hn::MulAdd(hn::Sqrt(square), hn::Set(d, rates.unbias), hn::Set(d, eps));
    return weight - hn::MulAdd(direction, hn::Set(d, rates.step_size), weight * hn::Set(d, rates.decay));
  });
}

void sgd(const Sgd& op, Range elements) {
  const float lr = lr_of(op.update);
  const float decay = op.update.weight_decay;
  const Row velocity(op.velocity, 0);
  apply(op.update, elements, [&](auto d, Index i, auto weight, auto grad) HWY_ATTR {
    if (op.replaces) return grad * hn::Set(d, op.update.state->token_weight);
    auto direction = hn::MulAdd(weight, hn::Set(d, decay), grad);
    if (velocity.given()) {
      direction = hn::MulAdd(velocity.load(d, i), hn::Set(d, op.momentum), direction);
      velocity.store(d, i, direction);
    }
    return hn::NegMulAdd(direction, hn::Set(d, lr), weight);
  });
}

void nesterov(const Nesterov& op, Range elements) {
  const float factor = gradient_factor(op.update);
  if (std::isnan(factor)) return;
  const Row grads(op.update.grad, 0);
  const Row means(op.mean, 0);
  for_lanes(elements.size(), [&](auto d, Index offset) HWY_ATTR {
    const Index i = elements.begin + offset;
    const auto share = grads.load(d, i) * hn::Set(d, factor * (1 - op.momentum));
    const auto mean = hn::MulAdd(means.load(d, i), hn::Set(d, op.momentum), share);
    means.store(d, i, mean);
    grads.store(d, i, hn::MulAdd(mean, hn::Set(d, op.momentum), share));
  });
}

}  // namespace
}  // namespace vit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vit::cpu {

HWY_EXPORT(sum_squares);
HWY_EXPORT(adamw);
HWY_EXPORT(sgd);
HWY_EXPORT(nesterov);

double sum_squares(const Tensor& vector, Range elements) { return HWY_DYNAMIC_DISPATCH(sum_squares)(vector, elements); }
void adamw(const AdamW& op, Range elements) { HWY_DYNAMIC_DISPATCH(adamw)(op, elements); }
void sgd(const Sgd& op, Range elements) { HWY_DYNAMIC_DISPATCH(sgd)(op, elements); }
void nesterov(const Nesterov& op, Range elements) { HWY_DYNAMIC_DISPATCH(nesterov)(op, elements); }

}  // namespace vit::cpu
#endif
