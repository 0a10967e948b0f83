// Which keys a query sees. They are always the first so many. Queries and keys are counted from the start of the
// shape's ranges here.
#pragma once

#include "kernels/ops.hpp"

namespace vit {

constexpr Index visible_keys(const AttentionShape& shape, Index query) {
  if (!shape.causal) return shape.keys.size();
  return std::clamp<Index>(shape.queries.begin + query + 1 - shape.keys.begin, 0, shape.keys.size());
}

// How many queries lie before `key`, and so cannot see it.
constexpr Index queries_blind_to(const AttentionShape& shape, Index key) {
  if (!shape.causal) return 0;
  return std::clamp<Index>(shape.keys.begin + key - shape.queries.begin, 0, shape.queries.size());
}

// Whether any key is hidden from any query.
constexpr bool is_masked(const AttentionShape& shape) { return visible_keys(shape, 0) < shape.keys.size(); }

// The sum of `visible_keys` over the queries.
constexpr Index visible_pairs(const AttentionShape& shape) {
  const Index keys = shape.keys.size();
  if (!shape.causal) return shape.queries.size() * keys;
  const auto pairs_before = [&](Index position) {
    const Index rows = std::max<Index>(position - shape.keys.begin, 0);
    const Index triangle = std::min(rows, keys);
    return triangle * (triangle + 1) / 2 + (rows - triangle) * keys;
  };
  return pairs_before(shape.queries.end) - pairs_before(shape.queries.begin);
}

}  // namespace vit
