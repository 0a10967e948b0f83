#include "lib/models/vision/patch_mean.hpp"

#include "lib/models/vision/shape.hpp"

namespace vit {

PatchMean::PatchMean(Context& context, StreamShape stream)
    : context_(context),
      stream_(context.place, stream),
      holders_(context.groups.over(stream_.layout().tokens)),
      tokens_(stream_.rows({}).tokens),
      share_(1 / static_cast<float>(stream.tokens - 1)) {}

Tensor PatchMean::forward(const Pass& pass, const Tensor& x) const {
  const Arena::Scope scope(context_.scratch());
  const Tensor sums = zeros_for(pass);
  for (Index i = 0; i < sums.rows; ++i) context_.run(ColumnSum{patches_of(x, i), sums.row_range({i, i + 1})});
  context_.run(holders_, all_reduce(sums));
  const Tensor mean = pass.tape.take(class_rows(stream_, x).rows, sums.cols, context_.compute);
  context_.run(Multiply{.a = sums.row_range({0, mean.rows}), .to = mean, .factor = share_});
  return mean;
}

// The rank with the class token has the gradient, and the others add zeros.
void PatchMean::backward(const Pass& pass, const Tensor& d_mean, const Tensor& dx) const {
  const Arena::Scope scope(context_.scratch());
  const Tensor d_patch = zeros_for(pass);
  context_.run(Multiply{.a = d_mean, .to = d_patch.row_range({0, d_mean.rows}), .factor = share_});
  context_.run(holders_, all_reduce(d_patch));
  for (Index i = 0; i < d_patch.rows; ++i) {
    const Tensor patches = patches_of(dx, i);
    context_.run(Copy{.from = d_patch.row_range({i, i + 1}).repeated(patches.rows), .to = patches});
  }
}

Tensor PatchMean::zeros_for(const Pass& pass) const {
  const Tensor zeros =
      context_.scratch().take(stream_.rows(pass.samples).samples.size(), stream_.features().size(), DType::f32);
  context_.run(Zero{zeros});
  return zeros;
}

Tensor PatchMean::patches_of(const Tensor& x, Index sample) const {
  return x.row_range({sample * tokens_.size() + tokens_.overlap(kClassToken).size(), (sample + 1) * tokens_.size()});
}

}  // namespace vit
