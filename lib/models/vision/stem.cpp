#include "lib/models/vision/stem.hpp"

#include <cmath>
#include <utility>

namespace vit {
namespace {

// The first outputs copy one input channel each, through the kernel's centre. Any further outputs stay random.
FixedElements identity(const ConvPlan& plan) {
  return [channels = plan.matmul.w_rows.count, taps = plan.side * plan.side](Index row,
                                                                             Index col) -> std::optional<float> {
    if (col >= channels) return std::nullopt;
    return row == col * taps + taps / 2 ? 1.0F : 0.0F;
  };
}

}  // namespace

StemLayer::StemLayer(Context& context, std::size_t number, StemInit init, const ConvPlan& own, const ConvPlan& next)
    : context_(context),
      first_(number == 0),
      pooling_(pooling_after(*own.window)),
      convolved_(own.y_tokens),
      pooled_(next.x_tokens),
      // No norm follows it, so it starts as He et al. advise, and keeps its input's scale.
      convolution_(make_convolution(context, "vit.embeddings.stem." + std::to_string(number), own,
                                    std::sqrt(2.0 / static_cast<double>(own.matmul.w_rows.size())),
                                    init == StemInit::identity && !first_ ? identity(own) : FixedElements{})),
      onward_(context, own.matmul.y, next.matmul.x, own.matmul.w_cols.size()),
      back_(context, next.matmul.x, own.matmul.y, own.matmul.w_cols.size()) {}

StemLayer::Saved StemLayer::forward(const Pass& pass, const Tensor& x) const {
  const Arena::Scope scope(context_.scratch());
  const Tensor convolved =
      convolution_.forward({pass.samples, convolved_}, x, context_.scratch(), context_.result_type());
  const Index rows = convolved.rows / convolved_.size() * pooled_.size();
  const Tensor pooled = context_.scratch().take(rows, convolved.cols, convolved.dtype);
  const Tensor winners = pass.tape.take(rows, convolved.cols, DType::u8);
  context_.run(ReluPool{pooling_, convolved, pooled, winners});
  return {winners, onward_.run({pass.samples, pooled_}, pooled, pass.tape, context_.compute)};
}

Tensor StemLayer::backward(const Pass& pass, const Tensor& x, const Saved& saved, const Tensor& dy) const {
  const Tensor d_pooled = back_.run({pass.samples, pooled_}, dy, context_.result_type());
  const Index rows = d_pooled.rows / pooled_.size() * convolved_.size();
  Tensor d_convolved = context_.scratch().take(rows, d_pooled.cols, d_pooled.dtype);
  context_.run(ReluPoolBackward{pooling_, d_pooled, saved.winners, d_convolved});
  if (d_convolved.dtype != context_.compute) {
    const Tensor wide = std::exchange(d_convolved, context_.scratch().take(rows, d_pooled.cols, context_.compute));
    context_.run(Copy{.from = wide, .to = d_convolved});
  }
  if (!first_) return convolution_.backward({pass.samples, convolved_}, x, d_convolved, d_pooled.dtype, pass.stash);
  convolution_.backward_parameters({pass.samples, convolved_}, x, d_convolved, pass.stash);
  return {};
}

}  // namespace vit
