#include "lib/parallel/norm.hpp"

namespace vit {

Norm::Norm(Context& context, const std::string& name, const Layout& layout, Index features, double eps)
    : context_(context),
      gain_(context.parameters.add(
          {name + ".weight", ParameterSpec::Kind::gain, {}, {features, 1, layout.features}, layout.row_axes()})),
      bias_(
          context.parameters.add({name + ".bias", ParameterSpec::Kind::bias, {}, gain_.spec.cols, layout.row_axes()})),
      features_(context.groups.over(layout.features)),
      eps_(static_cast<float>(eps)) {}

Norm::Saved Norm::forward(const Tensor& x, Arena& tape) const {
  const Arena::Scope scope(context_.scratch());
  Tensor moments;
  if (features_.size() > 1) {
    moments = context_.scratch().take(features_.size() * x.rows, kMomentCols, DType::f32);
    const Collective gathering = all_gather(moments, 1);
    context_.run(RowMoments{x, features_.piece(gathering)});
    context_.run(features_, gathering);
  }
  const Saved saved{.unit = tape.take(x.rows, x.cols, context_.compute),
                    .inv_std = tape.take(x.rows, 1, DType::f32),
                    .y = tape.take(x.rows, x.cols, context_.compute)};
  context_.run(LayerNorm{.x = x,
                         .moments = moments,
                         .gain = gain_.value,
                         .bias = bias_.value,
                         .eps = eps_,
                         .unit = saved.unit,
                         .inv_std = saved.inv_std,
                         .y = saved.y});
  return saved;
}

void Norm::backward(const Saved& saved, const Tensor& dy, const Tensor& dx, const Copy& branch) const {
  const Arena::Scope scope(context_.scratch());
  Tensor sums;
  if (features_.size() > 1) {
    sums = context_.scratch().take(dy.rows, 2, DType::f32);
    context_.run(LayerNormSums{dy, saved.unit, gain_.value, sums});
    context_.run(features_, all_reduce(sums));
  }
  context_.run(LayerNormBackward{.dy = dy,
                                 .unit = saved.unit,
                                 .inv_std = saved.inv_std,
                                 .gain = gain_.value,
                                 .sums = sums,
                                 .all_features = gain_.spec.cols.size(),
                                 .dx = dx,
                                 .d_gain = gain_.grad,
                                 .d_bias = bias_.grad,
                                 .branch = branch});
}

}  // namespace vit
