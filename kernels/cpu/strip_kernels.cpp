// The packing and the multiplying of a StripProduct.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/strip_kernels.cpp"
#include <hwy/foreach_target.h>  // compiles the rest of this file once for each instruction set

#include "kernels/cpu/small_product-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace vit::cpu::HWY_NAMESPACE {
namespace {

constexpr Index kStripWidth = (kManyRegisters ? 4 : 2) * kLanes;

Index vector_width() { return kLanes; }
Index strip_width() { return kStripWidth; }

// The last strip may be narrower.
Range cols_of(const MatMul& op, Index strip) {
  return Range{0, op.out.cols}.overlap(Range{strip, strip + 1}.scaled(kStripWidth));
}

// Some rows and columns of a matrix, which may be stored transposed.
Tensor part(const Tensor& stored, bool transposed, Range rows, Range cols) {
  return transposed ? stored.row_range(cols).col_range(rows) : stored.row_range(rows).col_range(cols);
}

HWY_INLINE void copy_rows(const Tensor& from, const Tensor& to) {
  const Index cols = from.cols;
  const float* source = from.row(0);
  float* target = to.row(0);
  const Index in = from.stride;
  const Index out = to.stride;
  for (Index left = from.rows; left > 0; --left, source += in, target += out)
    for_lanes(cols, [&](auto d, Index i) HWY_ATTR { hn::StoreU(hn::LoadU(d, source + i), d, target + i); });
}

void pack_strip(const MatMul& op, Range inner, Index strip, const Tensor& to) {
  const Tensor from = part(op.b, op.transpose_b, inner, cols_of(op, strip));
  op.transpose_b ? cpu::transpose(from, to, {0, from.rows}) : copy_rows(from, to);
}

// A tile walks down a transposed a, whose rows would share a few of the cache's sets if their length is round.
// Those of a copy are an odd number of lines apart. It pays off once enough strips use it.
Tensor spread_out(const Tensor& a) {
  static thread_local Workspace workspace;
  const Tensor copy = workspace.matrix(a.rows, round_up(a.cols, 32) + 16);
  copy_rows(a, copy);
  return copy;
}

void multiply_block(const MatMul& op, const ProductBlock& block, const ProductBlock& next, const Tensor& packed) {
  const auto a_of = [&](const ProductBlock& which) { return part(op.a, op.transpose_a, which.rows, which.inner); };
  const auto b_of = [&](const ProductBlock& which, Index strip) {
    if (!packed.given()) return part(op.b, op.transpose_b, which.inner, cols_of(op, strip));
    const Index i = strip - which.strips.begin;
    return packed.row_range({i, i + 1}).reshaped(packed.cols / kStripWidth, kStripWidth).row_range(which.inner);
  };
  const auto out_of = [&](const ProductBlock& which, Index strip) {
    return op.out.row_range(which.rows).col_range(cols_of(op, strip));
  };
  const auto multiply = op.transpose_a ? multiply_small<true> : multiply_small<false>;
  const Tensor a = op.transpose_a && block.strips.size() >= 8 ? spread_out(a_of(block)) : a_of(block);
  const Tensor next_a = a_of(next);

  for (Index strip = block.strips.begin; strip < block.strips.end; ++strip) {
    // During a strip we fetch its share of the next block's a, and all else that the following strip needs.
    const bool last = strip + 1 == block.strips.end;
    const ProductBlock& then = last ? next : block;
    const Index following = last ? next.strips.begin : strip + 1;
    const Range share = Range{0, next_a.rows}.share(block.strips.size(), strip - block.strips.begin);
    const Tensor next_b = b_of(then, following);
    Prefetcher::Tensors wanted{next_a.row_range(share), next_b.dense() ? next_b.reshaped(1, next_b.size()) : next_b,
                               out_of(then, following)};
    Prefetcher ahead(wanted);

    static thread_local Workspace workspace;
    const Tensor b = packed.given() ? b_of(block, strip) : workspace.matrix(block.inner.size(), kStripWidth);
    if (!packed.given()) pack_strip(op, block.inner, strip, b);
    const float* bias = op.bias.given() ? op.bias.row(0) + cols_of(op, strip).begin : nullptr;
    multiply({a, b, out_of(block, strip), ahead, op.accumulate, bias});
  }
}

}  // namespace
}  // namespace vit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vit::cpu {

HWY_EXPORT(vector_width);
HWY_EXPORT(strip_width);
HWY_EXPORT(pack_strip);
HWY_EXPORT(multiply_block);

Index vector_width() { return HWY_DYNAMIC_DISPATCH(vector_width)(); }
Index strip_width() { return HWY_DYNAMIC_DISPATCH(strip_width)(); }
void pack_strip(const MatMul& op, Range inner, Index strip, const Tensor& to) {
  HWY_DYNAMIC_DISPATCH(pack_strip)(op, inner, strip, to);
}
void multiply_block(const MatMul& op, const ProductBlock& block, const ProductBlock& next, const Tensor& packed) {
  HWY_DYNAMIC_DISPATCH(multiply_block)(op, block, next, packed);
}

}  // namespace vit::cpu
#endif
