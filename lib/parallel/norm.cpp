#include "lib/parallel/norm.hpp"

namespace vit {
namespace {

const Parameter& add_vector(Context& context, std::string name, const Layout& layout, Index features, float start) {
  return context.parameters.add({.name = std::move(name),
                                 .kind = ParameterSpec::Kind::vector,
                                 .cols = {features, 1, layout.features},
                                 .summed = layout.row_axes(),
                                 .initial = {.mean = start}});
}

}  // namespace

Norm::Norm(Context& context, const NormSpec& spec, const Layout& layout, Index features)
    : context_(context),
      gain_(add_vector(context, spec.name + ".weight", layout, features, 1)),
      bias_(spec.kind == NormKind::rms ? nullptr : &add_vector(context, spec.name + ".bias", layout, features, 0)),
      features_(context.groups.over(layout.features)),
      eps_(static_cast<float>(spec.eps)),
      kind_(spec.kind) {}

Norm::Saved Norm::forward(const Tensor& x, Arena& tape) const {
  const Arena::Scope scope(context_.scratch());
  Tensor moments;
  if (features_.size() > 1) {
    moments = context_.scratch().take(features_.size() * x.rows, kMomentCols, DType::f32);
    const Collective gathering = all_gather(moments, 1);
    context_.run(RowMoments{x, features_.piece(gathering)});
    context_.run(features_, gathering);
  }
  const Saved saved{.x_hat = tape.take(x.rows, x.cols, context_.compute),
                    .inv_std = tape.take(x.rows, 1, DType::f32),
                    .y = tape.take(x.rows, x.cols, context_.compute)};
  context_.run(LayerNorm{.x = x,
                         .moments = moments,
                         .gain = gain_.value,
                         .bias = bias_ != nullptr ? bias_->value : Tensor{},
                         .eps = eps_,
                         .x_hat = saved.x_hat,
                         .inv_std = saved.inv_std,
                         .y = saved.y,
                         .kind = kind_});
  return saved;
}

void Norm::backward(const Saved& saved, const Tensor& dy, const Tensor& dx, const DropoutAdd& branch) const {
  const Arena::Scope scope(context_.scratch());
  Tensor sums;
  if (features_.size() > 1) {
    sums = context_.scratch().take(dy.rows, 2, DType::f32);
    context_.run(LayerNormSums{dy, saved.x_hat, gain_.value, sums});
    context_.run(features_, all_reduce(sums));
  }
  context_.run(LayerNormBackward{.dy = dy,
                                 .x_hat = saved.x_hat,
                                 .inv_std = saved.inv_std,
                                 .gain = gain_.value,
                                 .sums = sums,
                                 .all_features = gain_.spec.cols.size(),
                                 .dx = dx,
                                 .d_gain = gain_.grad,
                                 .d_bias = bias_ != nullptr ? bias_->grad : Tensor{},
                                 .branch = branch,
                                 .kind = kind_});
}

}  // namespace vit
