#include "lib/nn/dropout.hpp"

namespace vit {

DropoutSite::DropoutSite(Context& context, StreamShape stream, const DropoutSpec& elements, const DropoutSpec& path)
    : context_(context),
      stream_(context.place, stream),
      dropout_{static_cast<float>(elements.probability), elements.random, context.state.row<StepState>(0)},
      drop_path_{static_cast<float>(path.probability), path.random, dropout_.state} {}

DropoutAdd DropoutSite::operation(const Pass& pass, Range tokens, const Tensor& from, const Tensor& to,
                                  const Tensor& plus) const {
  return {from, to, plus, during(pass), stream_.offset({pass.samples, tokens}), pass.training ? drop_path_ : Dropout{}};
}

Tensor DropoutSite::branch_gradient(const Pass& pass, Range tokens, const Tensor& d_stream) const {
  const DropoutAdd copy = branch_gradient_operation(pass, tokens, d_stream);
  if (!copy.to.given()) return d_stream;
  context_.run(copy.reading(d_stream));
  return copy.to;
}

std::optional<DropoutAdd> DropoutSite::branch_gradient_operation(const Pass& pass, Range tokens) const {
  if (!dropout_.active() && !drop_path_.active() && context_.compute == DType::f32) return std::nullopt;
  return operation(pass, tokens, {}, {});
}

DropoutAdd DropoutSite::branch_gradient_operation(const Pass& pass, Range tokens, const Tensor& d_stream) const {
  std::optional<DropoutAdd> copy = branch_gradient_operation(pass, tokens);
  if (copy) copy->to = context_.scratch().take(d_stream.rows, d_stream.cols, context_.compute);
  return copy.value_or(DropoutAdd{});
}

}  // namespace vit
