// LayerNorm and RMSNorm, forward and backward.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/layer_norm.cpp"
#include <hwy/foreach_target.h>  // compiles the rest of this file once for each instruction set

#include <cmath>

#include "kernels/cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace vit::cpu::HWY_NAMESPACE {
namespace {

// A row's sums end in a long chain of dependent steps. So each stage runs on a few rows before the next begins, and
// their chains overlap.
constexpr Index kRowsAtOnce = 8;

template <class Work>
HWY_INLINE void in_groups(Range rows, const Work& work) {
  for (Index r = rows.begin; r < rows.end; r += kRowsAtOnce) work(rows.overlap({r, r + kRowsAtOnce}));
}

template <class... Rows>
HWY_INLINE void fetch_next_group(Index i, const Rows&... rows) {
  (rows.prefetch(kRowsAtOnce, i), ...);
}

using GroupMoments = std::array<Moments, kRowsAtOnce>;

HWY_INLINE GroupMoments moments_of(const Tensor& x, Range group) {
  GroupMoments moments{};
  const Index cols = x.cols;
  if (cols == 0) return moments;
  const auto count = static_cast<float>(cols);
  Row row(x, group.begin);
  for (Index r = 0; r < group.size(); ++r, row.next())
    moments[r] = {count, sum_lanes(cols, [&](auto d, Index i) HWY_ATTR { return row.load(d, i); }) / count};
  row = Row(x, group.begin);
  for (Index r = 0; r < group.size(); ++r, row.next()) {
    moments[r].squares = sum_lanes(cols, [&, mean = moments[r].mean](auto d, Index i) HWY_ATTR {
      const auto distance = row.load(d, i) - hn::Set(d, mean);
      return distance * distance;
    });
  }
  return moments;
}

void row_moments(const RowMoments& op, Range rows) {
  in_groups(rows, [&](Range group) HWY_ATTR {
    const GroupMoments moments = moments_of(op.x, group);
    for (Index r = 0; r < group.size(); ++r) *op.moments.row<Moments>(group.begin + r) = moments[r];
  });
}

void layer_norm(const LayerNorm& op, Range rows) {
  const Index cols = op.x.cols;
  const float* gain = op.gain.row(0);
  const float* bias = op.bias.row(0);
  Row x(op.x, rows.begin);
  Row x_hat(op.x_hat, rows.begin);
  Row y(op.y, rows.begin);
  in_groups(rows, [&](Range group) HWY_ATTR {
    GroupMoments moments = op.moments.given() ? GroupMoments{} : moments_of(op.x, group);
    for (Index r = 0; r < group.size(); ++r) {
      if (op.moments.given()) moments[r] = merge_moments(op.moments, group.begin + r, op.x.rows);
      moments[r] = moments_for(op.kind, moments[r]);
      *op.inv_std.row(group.begin + r) = 1 / std::sqrt(moments[r].squares / moments[r].count + op.eps);
    }
    for (Index r = 0; r < group.size(); ++r, x.next(), x_hat.next(), y.next()) {
      const float mean = moments[r].mean;
      const float inv_std = *op.inv_std.row(group.begin + r);
      for_lanes(cols, [&](auto d, Index i) HWY_ATTR {
        fetch_next_group(i, x, x_hat, y);
        const auto value = (x.load(d, i) - hn::Set(d, mean)) * hn::Set(d, inv_std);
        x_hat.store(d, i, value);
        y.store(d, i,
                hn::MulAdd(value, hn::LoadU(d, gain + i), bias != nullptr ? hn::LoadU(d, bias + i) : hn::Zero(d)));
      });
    }
  });
}

using Sums = std::array<float, 2>;

HWY_INLINE Sums sums_of(const Row& dy, const Row& x_hat, const float* gain, Index cols) {
  const auto d_x_hat = [&](auto d, Index i) HWY_ATTR { return dy.load(d, i) * hn::LoadU(d, gain + i); };
  return {sum_lanes(cols, d_x_hat),
          sum_lanes(cols, [&](auto d, Index i) HWY_ATTR { return d_x_hat(d, i) * x_hat.load(d, i); })};
}

void layer_norm_sums(const LayerNormSums& op, Range rows) {
  for (Index r = rows.begin; r < rows.end; ++r) {
    *op.sums.row<Sums>(r) = sums_of(Row(op.dy, r), Row(op.x_hat, r), op.gain.row(0), op.dy.cols);
  }
}

// dx = inv_std (g - mean(g) - x_hat mean(g x_hat)), where g = dy gain. RMSNorm leaves out mean(g).
void layer_norm_backward(const LayerNormBackward& op, Range rows, float* sums) {
  const Index cols = op.dy.cols;
  const float* gain = op.gain.row(0);
  float* d_gain = sums;
  float* d_bias = sums + cols;
  const auto features = static_cast<float>(op.all_features);
  const DropoutAdd branch = op.branch.reading(op.dx);
  Row dy(op.dy, rows.begin);
  Row x_hat(op.x_hat, rows.begin);
  Row dx(op.dx, rows.begin);
  in_groups(rows, [&](Range group) HWY_ATTR {
    std::array<Sums, kRowsAtOnce> row_sums{};
    for (Index r = group.begin; r < group.end; ++r)
      row_sums[r - group.begin] =
          op.sums.given() ? *op.sums.row<Sums>(r) : sums_of(Row(op.dy, r), Row(op.x_hat, r), gain, cols);
    for (Index r = 0; r < group.size(); ++r, dy.next(), x_hat.next(), dx.next()) {
      const float mean = op.kind == NormKind::rms ? 0 : row_sums[r][0] / features;
      const float projection = row_sums[r][1] / features;
      const float inv_std = *op.inv_std.row(group.begin + r);
      for_lanes(cols, [&](auto d, Index i) HWY_ATTR {
        fetch_next_group(i, dy, x_hat, dx);
        const auto grad = dy.load(d, i);
        const auto value = x_hat.load(d, i);
        const auto centred =
            grad * hn::LoadU(d, gain + i) - hn::MulAdd(value, hn::Set(d, projection), hn::Set(d, mean));
        dx.store(d, i, hn::MulAdd(centred, hn::Set(d, inv_std), dx.load(d, i)));
        hn::StoreU(hn::MulAdd(grad, value, hn::LoadU(d, d_gain + i)), d, d_gain + i);
        hn::StoreU(grad + hn::LoadU(d, d_bias + i), d, d_bias + i);
      });
    }
    if (branch.to.given()) cpu::copy(branch, group);
  });
}

}  // namespace
}  // namespace vit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vit::cpu {

HWY_EXPORT(row_moments);
HWY_EXPORT(layer_norm);
HWY_EXPORT(layer_norm_sums);
HWY_EXPORT(layer_norm_backward);

void row_moments(const RowMoments& op, Range rows) { HWY_DYNAMIC_DISPATCH(row_moments)(op, rows); }
void layer_norm(const LayerNorm& op, Range rows) { HWY_DYNAMIC_DISPATCH(layer_norm)(op, rows); }
void layer_norm_sums(const LayerNormSums& op, Range rows) { HWY_DYNAMIC_DISPATCH(layer_norm_sums)(op, rows); }
void layer_norm_backward(const LayerNormBackward& op, Range rows, float* sums) {
  HWY_DYNAMIC_DISPATCH(layer_norm_backward)(op, rows, sums);
}

}  // namespace vit::cpu
#endif
