// The embedding lookup and its gradient.
#include <cstring>

#include "kernels/cpu/kernels.hpp"

namespace vit::cpu {

void lookup(const Lookup& op, Range rows) {
  for (Index r = rows.begin; r < rows.end; ++r) {
    const Tensor y = op.y.row_range({r, r + 1});
    if (const Index entry = entry_of(op, r); entry != kNoEntry) {
      copy({.from = op.table.row_range({entry, entry + 1}), .to = y}, {0, 1});
    } else {
      std::memset(y.data, 0, y.bytes());
    }
  }
}

void lookup_backward(const LookupBackward& op, Range features) {
  for (Index r = 0; r < op.dy.rows; ++r) {
    const Index entry = entry_of(op, r);
    if (entry == kNoEntry) continue;
    const Tensor sums = op.d_table.row_range({entry, entry + 1}).col_range(features);
    copy({.from = op.dy.row_range({r, r + 1}).col_range(features), .to = sums, .plus = sums}, {0, 1});
  }
}

}  // namespace vit::cpu
