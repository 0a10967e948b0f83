#include "lib/nn/mlp.hpp"

namespace vit {
namespace {

// The hidden units, each `columns` wide. A wide layer is shared out in eights, which keeps every rank's matmuls aligned
// to 16 bytes at the cost of at most 2% in balance.
Split hidden_units(const Context& context, Index width, Index columns) {
  const Index unit = width % 8 == 0 && width >= Index{400} * context.place.mesh().size(tensor_axes()) ? 8 : 1;
  return {width / unit, unit * columns};
}

}  // namespace

MlpBranch::MlpBranch(Context& context, StreamShape stream, const MlpSpec& spec)
    : context_(context),
      gelu_(spec.gelu),
      norm_(context, spec.norm, residual_layout(context.place), stream.features),
      up_(make_dense(context, spec.up, Half::first, {stream.features},
                     hidden_units(context, spec.width, spec.gelu ? 1 : 2))),
      down_(context, stream, spec.down, hidden_units(context, spec.width, 1)) {}

MlpBranch::Saved MlpBranch::activate(const Pass& pass, Range tokens, const Tensor& stream) const {
  const Rows rows{pass.samples, tokens};
  Saved saved{.norm = norm_.forward(stream, pass.tape)};
  saved.input = up_.input(rows, saved.norm.y, pass.tape);
  const MatmulPlan& down = down_.plan();
  const Tensor activation =
      pass.tape.take(down.x.shard(context_.place, rows).size(), down.x_features.size(), context_.compute);
  saved.hidden = up_.forward(rows, saved.input, pass.tape, context_.compute,
                             gelu_ ? Gelu{.form = *gelu_, .y = activation} : Epilogue{});
  if (!gelu_) context_.run(SwiGlu{saved.hidden, activation});
  saved.down = down_.save(pass, tokens, activation);
  return saved;
}

void MlpBranch::backward(const Pass& pass, Range tokens, const Saved& saved, const Tensor& d_stream,
                         const DropoutAdd& next) const {
  const Arena::Scope scope(context_.scratch());
  const Rows rows{pass.samples, tokens};
  const Tensor d_hidden = backward_to_hidden(pass, tokens, saved, d_stream);
  const Tensor d_normed = up_.backward(rows, saved.input, d_hidden, context_.compute, pass.stash);
  norm_.backward(saved.norm, d_normed, d_stream, next);
}

Tensor MlpBranch::backward_to_hidden(const Pass& pass, Range tokens, const Saved& saved, const Tensor& d_stream) const {
  const Tensor gradient = down_.backward(pass, tokens, saved.down, d_stream, pass.gradient,
                                         gelu_ ? GeluBackward{*gelu_, saved.hidden} : Epilogue{});
  if (gelu_) return gradient;
  context_.run(SwiGluBackward{saved.hidden, gradient, saved.hidden});
  return saved.hidden;
}

}  // namespace vit
