// Which keys a query sees: those from `first_key` up to `visible_keys`, if there are any. Neither bound falls from one
// query to the next. Samples, queries and keys are counted from the start of the shape's ranges here.
#pragma once

#include "kernels/ops.hpp"

namespace vit {

constexpr Index visible_keys(const AttentionShape& shape, Index query) {
  if (!shape.causal) return shape.keys.size();
  return std::clamp<Index>(shape.queries.begin + query + 1 - shape.keys.begin, 0, shape.keys.size());
}

constexpr bool hides_early_keys(const AttentionShape& shape) {
  return shape.documents.positions != nullptr ||
         (shape.window > 0 && shape.queries.end - shape.window > shape.keys.begin);
}

constexpr Index first_key_in_window(const AttentionShape& shape, Index query) {
  if (shape.window == 0) return 0;
  return std::clamp<Index>(shape.queries.begin + query + 1 - shape.window - shape.keys.begin, 0, shape.keys.size());
}

// It reads the backend's memory.
constexpr Index first_key(const AttentionShape& shape, Index sample, Index query) {
  const auto& [positions, first_sample] = shape.documents;
  if (positions == nullptr) return first_key_in_window(shape, query);
  const Index token = shape.queries.begin + query;
  const Index position = positions[(shape.samples.begin + sample - first_sample) * shape.all_tokens + token];
  return std::clamp<Index>(token - std::max<Index>(position, 0) - shape.keys.begin, first_key_in_window(shape, query),
                           shape.keys.size());
}

// How many queries lie before `key`, and so cannot see it.
constexpr Index queries_blind_to(const AttentionShape& shape, Index key) {
  if (!shape.causal) return 0;
  return std::clamp<Index>(shape.keys.begin + key - shape.queries.begin, 0, shape.queries.size());
}

// Whether any query has a later key.
constexpr bool is_masked(const AttentionShape& shape) { return visible_keys(shape, 0) < shape.keys.size(); }

// How many pairs of a query and a key remain if each sample is one document.
constexpr Index visible_pairs(const AttentionShape& shape) {
  const Index keys = shape.keys.size();
  if (!shape.causal) return shape.queries.size() * keys;
  const auto pairs_before = [&](Index position) {
    const Index rows = std::max<Index>(position - shape.keys.begin, 0);
    const Index triangle = std::min(rows, keys);
    return triangle * (triangle + 1) / 2 + (rows - triangle) * keys;
  };
  const auto pairs_from = [&](Index distance) {  // of the keys that are at least this far behind their queries
    return pairs_before(shape.queries.end - distance) - pairs_before(shape.queries.begin - distance);
  };
  return pairs_from(0) - (shape.window > 0 ? pairs_from(shape.window) : 0);
}

}  // namespace vit
