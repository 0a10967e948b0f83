#include "kernels/cpu/strip_product.hpp"

#include <bit>
#include <numeric>
#include <string_view>
#include <utility>

#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/threads.hpp"

namespace vit::cpu {
namespace {

// A block's part of a, and the next block's, stay in the second-level cache: each is at most 132 KiB.
struct BlockSize {
  Index tiles;
  Index inner;
};
constexpr BlockSize kPlainBlock{22, 256};
constexpr BlockSize kTransposedBlock{44, 128};
constexpr Index kPackedFloats = Index{1} << 19U;  // of b at a time, in the shared cache

Range tiles_of(const MatMul& op) { return {0, ceil_div(op.out.rows, kTileRows)}; }
Range rows_of(const MatMul& op, Range tiles) { return Range{0, op.out.rows}.overlap(tiles.scaled(kTileRows)); }
Range strips_of(const MatMul& op) { return {0, ceil_div(op.out.cols, strip_width())}; }

// Computes a part of the product, one slice of the inner dimension after another. A thread usually goes on with the
// indices that follow, so their first slice is fetched meanwhile.
void multiply_slices(MatMul op, const ProductBlock& part, const Tensor& packed) {
  const auto after = [](Range some, Index end) { return Range{0, end}.overlap({some.end, some.end + some.size()}); };
  ProductBlock then = part;
  if (op.transpose_a && part.inner.end < op.a.rows) {
    then.inner = after(part.inner, op.a.rows);
  } else {
    then.rows = after(part.rows, op.out.rows);
  }
  const Index slices = ceil_div(part.inner.size(), (op.transpose_a ? kTransposedBlock : kPlainBlock).inner);
  const auto slice = [&](const ProductBlock& of, Index i) -> ProductBlock {
    return {of.rows, of.strips, of.inner.share(slices, i)};
  };
  for (Index i = 0; i < slices; ++i) {
    multiply_block(op, slice(part, i), i + 1 < slices ? slice(part, i + 1) : slice(then, 0), packed);
    op.accumulate = true;
    op.bias = {};
  }
}

// A weight's gradient is small and its operands are long, so a task packs b as it goes. Splitting the result finely
// would read the operands many times, so threads split the sum too. Its terms are then added in a fixed order.
void multiply_transposed(const MatMul& op, Workspace& workspace) {
  constexpr Index kMostCols = 1024;   // of a task, whose result is then at most about 1 MiB
  constexpr Index kLeastInner = 512;  // so that adding up the terms is a small part of the work
  constexpr Index kTasksForEach = 4;  // so that a slow core does not hold the rest up
  constexpr Index kTermBytes = Index{16} << 20U;
  const Index threads = omp_get_max_threads();
  const Index across = ceil_div(op.out.cols, kMostCols);
  const Index least_down = ceil_div(tiles_of(op).size(), kTransposedBlock.tiles);
  const Index wanted = threads == 1 ? 1 : ceil_div(kTasksForEach * threads, least_down * across);
  const Index allowed = std::min(op.a.rows / kLeastInner, 1 + kTermBytes / op.out.bytes());
  const auto terms = static_cast<Index>(std::bit_floor<std::uint64_t>(std::clamp<Index>(allowed, 1, wanted)));
  const Index down = round_up(least_down, threads / std::gcd(threads, across * terms));  // as many tasks for each

  const Tensor later_terms = workspace.matrix(terms - 1, op.out.size());
  share_out(across * down * terms, {1, 1}, [&](Range task) {
    const Index term = task.begin % terms;
    const Index part = task.begin / terms;
    MatMul into = op;
    if (term > 0) {
      into.out = later_terms.row_range({term - 1, term}).reshaped(op.out.rows, op.out.cols);
      into.bias = {};
      into.accumulate = false;
    }
    multiply_slices(into,
                    {.rows = rows_of(op, tiles_of(op).share(down, part % down)),
                     .strips = strips_of(op).share(across, part / down),
                     .inner = Range{0, op.a.rows}.share(terms, term)},
                    {});
  });
  parallel_for(terms > 1 ? op.out.rows : 0, terms * op.out.cols, [&](Range rows) {
    for (Index r = rows.begin; r < rows.end; ++r)
      column_sum(later_terms.col_range(Range{r, r + 1}.scaled(op.out.cols)), {0, later_terms.rows}, op.out.row(r));
  });
}

}  // namespace

bool StripProduct::in_use() { return std::string_view(simd_target()).starts_with("AVX"); }

// Packing b pays off once enough rows use it.
bool StripProduct::suits(const MatMul& op, Index threads) {
  return in_use() && op.out.cols % vector_width() == 0 && op.out.rows >= 8 * kTileRows * threads;
}

// A weight gets a copy of its own once a second product wants the same values, as with microbatches.
StripProduct::Kept* StripProduct::kept_copy(const MatMul& op, Index floats) {
  if (!op.b_is_weight) return nullptr;
  Kept& kept = kept_[{op.b.data, op.b.rows, op.b.cols, op.transpose_b}];
  if (std::exchange(kept.used, generation_) == generation_ && !kept.strips &&
      kept_bytes_ + 4 * floats <= kPackedBudget) {
    kept.strips = allocate(4 * floats);
    kept_bytes_ += 4 * floats;
  }
  return kept.strips ? &kept : nullptr;
}

void StripProduct::run(const MatMul& op) {
  if (op.transpose_a) return multiply_transposed(op, workspace_);
  const Index inner = op.a.cols;
  const Range strips = strips_of(op);
  const Index strip_floats = inner * strip_width();
  const Index panels = ceil_div(strips.size(), std::max<Index>(4, kPackedFloats / strip_floats));
  Kept* kept = kept_copy(op, strips.size() * strip_floats);
  const bool is_packed = kept != nullptr && std::exchange(kept->packed, generation_) == generation_;

  for (Index i = 0; i < panels; ++i) {
    const Range panel = strips.share(panels, i);
    const Tensor packed = kept != nullptr
                              ? Tensor{kept->strips.get(), DType::f32, strips.size(), strip_floats}.row_range(panel)
                              : workspace_.matrix(panel.size(), strip_floats);
    parallel_for(is_packed ? 0 : panel.size(), strip_floats, [&](Range some) {
      for (Index s = some.begin; s < some.end; ++s)
        pack_strip(op, {0, inner}, panel.begin + s, packed.row_range({s, s + 1}).reshaped(inner, strip_width()));
    });
    share_out(tiles_of(op).size(), {4, kPlainBlock.tiles}, [&](Range tiles) {
      multiply_slices(op, {rows_of(op, tiles), panel, {0, inner}}, packed);
    });
  }
}

}  // namespace vit::cpu
