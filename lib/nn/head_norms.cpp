#include "lib/nn/head_norms.hpp"

namespace vit {
namespace {

const Parameter& add_gain(Context& context, const NormSpec& spec, const AttentionPlan& plan) {
  return context.parameters.add({.name = spec.name + ".weight",
                                 .kind = ParameterSpec::Kind::vector,
                                 .cols = {plan.head_dim},
                                 .summed = plan.layout.row_axes() + plan.layout.features,
                                 .initial = {.mean = 1}});
}

}  // namespace

HeadNorms::HeadNorms(Context& context, const std::array<NormSpec, 2>& specs, const AttentionPlan& plan)
    : context_(context),
      group_(plan.group),
      dim_(plan.head_dim),
      eps_(static_cast<float>(specs[0].eps)),
      query_gain_(add_gain(context, specs[0], plan)),
      key_gain_(add_gain(context, specs[1], plan)) {}

// A row for each token and key head.
Tensor HeadNorms::heads(const Tensor& qkv, Index member) const {
  const Index width = (group_ + 2) * dim_;
  return qkv.reshaped(qkv.size() / width, width).col_range(Range{member, member + 1}.scaled(dim_));
}

HeadNorms::Saved HeadNorms::forward(const Tensor& qkv, Arena& tape) const {
  const Index rows = heads(qkv, 0).rows;
  const Saved saved{tape.take((group_ + 1) * rows, dim_, context_.compute),
                    tape.take((group_ + 1) * rows, 1, DType::f32)};
  for (Index member = 0; member <= group_; ++member) {
    const Range own = Range{member, member + 1}.scaled(rows);
    context_.run(LayerNorm{.x = heads(qkv, member),
                           .gain = gain(member).value,
                           .eps = eps_,
                           .x_hat = saved.x_hat.row_range(own),
                           .inv_std = saved.inv_std.row_range(own),
                           .y = heads(qkv, member),
                           .kind = NormKind::rms});
  }
  return saved;
}

void HeadNorms::backward(const Saved& saved, const Tensor& d_qkv) const {
  const Arena::Scope scope(context_.scratch());
  const Tensor dx = context_.scratch().take(heads(d_qkv, 0).rows, dim_, DType::f32);
  for (Index member = 0; member <= group_; ++member) {
    const Range own = Range{member, member + 1}.scaled(dx.rows);
    context_.run(Zero{dx});
    context_.run(LayerNormBackward{.dy = heads(d_qkv, member),
                                   .x_hat = saved.x_hat.row_range(own),
                                   .inv_std = saved.inv_std.row_range(own),
                                   .gain = gain(member).value,
                                   .all_features = dim_,
                                   .dx = dx,
                                   .d_gain = gain(member).grad,
                                   .branch = {.to = heads(d_qkv, member)},
                                   .kind = NormKind::rms});
  }
}

}  // namespace vit
