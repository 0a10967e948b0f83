// The embedding lookup and its gradient. A token is a column of the table, so each of its features is in a cache line
// of its own. The kernels take a few features at a time through all the rows, so that frequent tokens stay in cache.
#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/memory.hpp"

namespace vit::cpu {
namespace {

thread_local Workspace workspace;

Range features_of(Index strip, const Tensor& rows) {
  return Range{0, rows.cols}.overlap(Range{strip, strip + 1}.scaled(kLookupStrip));
}

// `Bits` has the size of the table's elements.
template <class Bits>
void gather(const Lookup& op, Range features, const Tensor& to) {
  const Bits* table = op.table.row<Bits>(features.begin);
  for (Index r = 0; r < to.rows; ++r) {
    const Index column = column_of(op, r);
    Bits* row = to.row<Bits>(r);
    for (Index f = 0; f < to.cols; ++f) row[f] = column == kNoColumn ? 0 : table[f * op.table.stride + column];
  }
}

}  // namespace

void lookup(const Lookup& op, Range strips) {
  for (Index strip = strips.begin; strip < strips.end; ++strip) {
    const Range features = features_of(strip, op.y);
    const Tensor found{workspace.matrix(op.y.rows, features.size()).data, op.table.dtype, op.y.rows, features.size()};
    found.dtype == DType::f32 ? gather<float>(op, features, found) : gather<std::uint16_t>(op, features, found);
    copy({.from = found, .to = op.y.col_range(features)}, {0, found.rows});
  }
}

void lookup_backward(const LookupBackward& op, Range strips) {
  for (Index strip = strips.begin; strip < strips.end; ++strip) {
    const Range features = features_of(strip, op.dy);
    const Tensor dy = workspace.matrix(op.dy.rows, features.size());
    copy({.from = op.dy.col_range(features), .to = dy}, {0, dy.rows});
    float* d_table = op.d_table.row(features.begin);
    for (Index r = 0; r < dy.rows; ++r) {
      const Index column = column_of(op, r);
      if (column == kNoColumn) continue;
      const float* row = dy.row(r);
      for (Index f = 0; f < dy.cols; ++f) d_table[f * op.d_table.stride + column] += row[f];
    }
  }
}

}  // namespace vit::cpu
