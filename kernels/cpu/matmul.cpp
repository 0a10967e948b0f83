#include "kernels/cpu/matmul.hpp"

#include <array>
#include <numeric>
#include <utility>
#include <vector>

#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/matmul_block.hpp"
#include "kernels/cpu/threads.hpp"
#include "kernels/cpu/tiles.hpp"
#include "kernels/routing.hpp"

namespace vit::cpu {
namespace {

// The height of a block. A chunk of its part of a, and the next chunk, should stay in the second-level cache.
constexpr Index kBlockTiles = 22;
constexpr Index kTransposedBlockTiles = 44;
constexpr Index kMostCols = 1024;  // of a block of a weight's gradient, whose sums are then about 1 MiB

// Each call has a number, by which a thread knows whether the panel that it holds is still good.
std::atomic<Index> calls;
thread_local std::array<Index, 2> held;

Range tiles_of(const MatMul& op) { return {0, ceil_div(op.out.rows, kTileRows)}; }
Range rows_of(const MatMul& op, Range tiles) { return Range{0, op.out.rows}.overlap(tiles.scaled(kTileRows)); }
Range strips_of(const MatMul& op) { return {0, ceil_div(op.out.cols, strip_width())}; }
Range cols_of(const MatMul& op, Range strips) { return Range{0, op.out.cols}.overlap(strips.scaled(strip_width())); }

// Into how many panels b's columns are cut. Narrow panels stay in cache, but a is read once for each.
Index count_panels(const MatMul& op, Index threads) {
  constexpr Index kCacheBytes = Index{512} << 10U;
  constexpr Index kLeastStrips = 4;              // even if they overflow that cache,
  constexpr Index kMostBytes = Index{4} << 20U;  // as long as a thread's copy stays this small
  constexpr Index kLeastRows = 256;  // that a thread runs through a panel, so that packing is a small part of its work
  const Index strip_bytes = op.a.cols * strip_width() * size_of(word_type(op.a.dtype));
  const Index width = std::max(kCacheBytes / strip_bytes, std::clamp<Index>(kMostBytes / strip_bytes, 1, kLeastStrips));
  const Index for_threads = std::min(threads, threads * kLeastRows / op.out.rows);
  return std::clamp(for_threads, ceil_div(strips_of(op).size(), width), strips_of(op).size());
}

// Forward and input gradients. A thread packs a panel of b once, and runs blocks of rows through it.
void multiply_by_panels(const MatMul& op) {
  const Index panels = count_panels(op, omp_get_max_threads());
  const Index tiles = tiles_of(op).size();
  const bool one_block = tiles <= kBlockTiles;
  const Index parts = one_block ? 1 : tiles;  // of a panel

  const Index call = ++calls;
  share_out(panels * parts, one_block ? BiteSize{1, 1} : BiteSize{4, kBlockTiles}, [&](Range bite) {
    for (Index panel = bite.begin / parts; panel * parts < bite.end; ++panel) {
      const Range all = Range{panel, panel + 1}.scaled(parts);
      const Range rows = rows_of(op, one_block ? tiles_of(op) : all.overlap(bite).relative_to(all));
      const MatMulBlock block{rows, cols_of(op, strips_of(op).share(panels, panel)), {0, op.a.cols}};
      const MatMulBlock next{Range{0, op.out.rows}.overlap({rows.end, rows.end + rows.size()}), block.cols,
                             block.inner};
      const bool is_held = std::exchange(held, {call, panel}) == std::array{call, panel};
      multiply_block(op, block, next, one_block ? PackedB::discard : is_held ? PackedB::reuse : PackedB::keep);
    }
  });
}

// A weight's gradient is small and its operands are long, so a task packs both as it goes. Splitting the result finely
// would pack them many times, so threads split the sum too. Its terms are then added in a fixed order.
void multiply_transposed(const MatMul& op, Workspace& partial_sums) {
  constexpr Index kLeastInner = 512;  // so that adding up the terms is a small part of the work
  constexpr Index kTermBytes = Index{16} << 20U;
  const Index threads = omp_get_max_threads();
  const Index across = ceil_div(op.out.cols, kMostCols);
  const Index least_down = ceil_div(tiles_of(op).size(), kTransposedBlockTiles);
  const Index wanted = ceil_div(threads, least_down * across);
  const Index allowed = std::min(op.a.rows / kLeastInner, 1 + kTermBytes / (op.out.size() * size_of(DType::f32)));
  const Index terms = op.out.dtype == DType::f32 ? std::clamp<Index>(allowed, 1, wanted) : 1;
  const Index down = round_up(least_down, threads / std::gcd(threads, across * terms));  // as many tasks for each

  const auto block_of = [&](Index task) -> MatMulBlock {
    return {.rows = rows_of(op, tiles_of(op).share(down, task % down)),
            .cols = cols_of(op, strips_of(op).share(across, task / down % across)),
            .inner = Range{0, op.a.rows}.share(terms, task / down / across % terms)};
  };
  // A later term has a row for b's sums below those of the result.
  const Index rows = op.out.rows;
  const Tensor later_terms = partial_sums.matrix(terms - 1, (rows + 1) * op.out.cols);
  share_out(terms * across * down, {1, 1}, [&](Range task) {
    const MatMulBlock block = block_of(task.begin);
    if (block.rows.empty()) return;
    MatMul into = op;
    if (const Index term = task.begin / down / across; term > 0) {
      const Tensor own = later_terms.row_range({term - 1, term}).reshaped(rows + 1, op.out.cols);
      into = {
          .a = op.a, .b = op.b, .out = own.row_range({0, rows}), .transpose_a = true, .transpose_b = op.transpose_b};
      if (op.b_sums.given()) into.b_sums = own.row_range({rows, rows + 1});
      if (block.rows.begin == 0) std::fill_n(own.row(rows) + block.cols.begin, block.cols.size(), 0.0F);
    }
    multiply_block(into, block, block_of(task.end), PackedB::discard);
  });
  if (terms == 1) return;
  parallel_for(rows + (op.b_sums.given() ? 1 : 0), terms * op.out.cols, [&](Range some) {
    for (Index r = some.begin; r < some.end; ++r) {
      column_sum(later_terms.col_range(Range{r, r + 1}.scaled(op.out.cols)), {0, later_terms.rows},
                 r < rows ? op.out.row(r) : op.b_sums.row(0));
    }
  });
}

struct ExpertBlock {
  Index group;
  Index panel;  // counted through all experts, or -1 if no other block shares it
  MatMulBlock block;
};

MatMul whole_matmul_of(const GroupedMatMul& op, Index group) {
  const auto [a, b, out] = matmul_of(op, group);
  return {.a = a,
          .b = b,
          .out = out,
          .transpose_a = op.transpose_a,
          .transpose_b = op.transpose_b,
          .accumulate = op.transpose_a};
}

// No block splits a sum. An expert with many rows has its gradient cut more finely, so that all threads get a share.
void add_blocks(const GroupedMatMul& op, Index group, std::vector<ExpertBlock>& blocks) {
  const MatMul own = whole_matmul_of(op, group);
  if (own.a.size() == 0 || own.out.size() == 0) return;
  const Index tiles = tiles_of(own).size();
  const Index for_threads = std::min(tiles, ceil_div(omp_get_max_threads() * own.a.rows, sorted_rows(op.routing)));
  const Index down =
      op.transpose_a ? std::max(for_threads, ceil_div(tiles, kTransposedBlockTiles)) : ceil_div(tiles, kBlockTiles);
  const Index across = op.transpose_a ? ceil_div(own.out.cols, kMostCols) : count_panels(own, 1);
  for (Index panel = 0; panel < across; ++panel) {
    const Index number = op.transpose_a || down == 1 ? -1 : std::ssize(blocks);
    for (Index part = 0; part < down; ++part) {
      blocks.push_back({group,
                        number,
                        {rows_of(own, tiles_of(own).share(down, part)),
                         cols_of(own, strips_of(own).share(across, panel)),
                         {0, op.transpose_a ? own.a.rows : own.a.cols}}});
    }
  }
}

}  // namespace

void multiply(const GroupedMatMul& op) {
  static thread_local std::vector<ExpertBlock> memory;
  std::vector<ExpertBlock>& blocks = memory;  // this thread's, for all threads
  blocks.clear();
  for (Index group = 0; group < op.routing.experts.size(); ++group) add_blocks(op, group, blocks);
  const Index call = ++calls;
  share_out(std::ssize(blocks), {1, 1}, [&](Range task) {
    const auto& [group, panel, block] = blocks[task.begin];
    const bool goes_on = task.end < std::ssize(blocks) && blocks[task.end].group == group;
    const bool is_held = std::exchange(held, {call, panel}) == std::array{call, panel};
    multiply_block(whole_matmul_of(op, group), block, goes_on ? blocks[task.end].block : block,
                   panel < 0 ? PackedB::discard
                   : is_held ? PackedB::reuse
                             : PackedB::keep);
  });
}

void multiply(const MatMul& op, Workspace& partial_sums) {
  op.transpose_a ? multiply_transposed(op, partial_sums) : multiply_by_panels(op);
}

}  // namespace vit::cpu
