#include "lib/nn/branch_output.hpp"

namespace vit {

BranchOutput::BranchOutput(Context& context, StreamShape stream, const BranchOutputSpec& spec, const Split& inputs)
    : context_(context),
      dense_(make_dense(context, spec.dense, Half::second, inputs, {stream.features})),
      dropout_(context, stream, spec.dropout, spec.drop_path) {
  if (!spec.scale) return;
  const Layout layout = residual_layout(context.place);
  scale_ = &context.parameters.add({.name = spec.scale->name,
                                    .kind = ParameterSpec::Kind::vector,
                                    .cols = {stream.features, 1, layout.features},
                                    .summed = layout.row_axes(),
                                    .initial = {.mean = static_cast<float>(spec.scale->initial)}});
}

BranchOutput::Saved BranchOutput::save(const Pass& pass, Range tokens, const Tensor& x) const {
  const Rows rows{pass.samples, tokens};
  Saved saved{dense_.input(rows, x, pass.tape)};
  if (scale_ != nullptr) saved.unscaled = dense_.forward(rows, saved.x, pass.tape, context_.compute);
  return saved;
}

void BranchOutput::add_to(const Pass& pass, Range tokens, const Saved& saved, const Tensor& stream) const {
  const Arena::Scope scope(context_.scratch());
  const DropoutAdd add = dropout_.add_to(pass, tokens, stream);
  if (scale_ == nullptr) {
    dense_.forward({pass.samples, tokens}, saved.x, context_.scratch(), context_.compute, add);
    return;
  }
  const Tensor scaled = context_.scratch().take(stream.rows, stream.cols, DType::f32);
  context_.run(Multiply{saved.unscaled, scale_->value.repeated(stream.rows), scaled});
  context_.run(add.reading(scaled));
}

Tensor BranchOutput::backward(const Pass& pass, Range tokens, const Saved& saved, const Tensor& d_stream,
                              const DropoutAdd& done, const Epilogue& epilogue) const {
  const Tensor d_branch = done.to.given() ? done.to : dropout_.branch_gradient(pass, tokens, d_stream);
  return dense_.backward({pass.samples, tokens}, saved.x,
                         scale_ != nullptr ? scale_backward(saved, d_branch) : d_branch, context_.compute, pass.stash,
                         epilogue);
}

Tensor BranchOutput::scale_backward(const Saved& saved, const Tensor& d_branch) const {
  const Tensor d_unscaled = context_.scratch().take(d_branch.rows, d_branch.cols, context_.compute);
  const Arena::Scope scope(context_.scratch());
  const Tensor terms = context_.scratch().take(d_branch.rows, d_branch.cols, DType::f32);
  context_.run(Multiply{d_branch, saved.unscaled, terms});
  context_.add_rows(terms, scale_->grad);
  context_.run(Multiply{d_branch, scale_->value.repeated(d_branch.rows), d_unscaled});
  return d_unscaled;
}

}  // namespace vit
