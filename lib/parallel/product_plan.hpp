// What one rank stores, multiplies and sends for Y[R,N] = X[R,K] W[K,N], worked out from the mode's roles.
#pragma once

#include <vector>

#include "lib/mesh/conv_strategies.hpp"
#include "lib/mesh/mesh.hpp"
#include "lib/parallel/layout.hpp"

namespace vit {

// An operand that the axes of one role leave unsplit: X for N, and Y for K. Going into the product it is gathered,
// and coming out of it, as Y and dX do, it is summed.
struct UnsplitOperand {
  Axes whole;        // each rank has all of it
  Axes on_samples;   // each rank has a share of its samples,
  Axes on_tokens;    // of its tokens,
  Axes on_features;  // or of its features
  Index units = 0;   // of the features that the rank multiplies
  Index unit = 1;    // features that stay together, such as a head's

  Axes split_axes() const { return on_samples + on_tokens + on_features; }
  Axes axes() const { return whole + split_axes(); }
};

// What each axis does in one product. An axis that is not named repeats the work.
struct Roles {
  Axes tokens;                                // split the tokens, and keep W whole
  std::vector<std::pair<Axis, Duty>> duties;  // outermost first
};

// Where a convolution's windows overlap, a share of the positions is not enough, and `sep` splits samples instead.
enum class Overlap : std::uint8_t { none, windows };

Roles mode_roles(const Mesh& mesh, Half half);
Roles conv_roles(const Mesh& mesh, const ConvStrategy& strategy, Overlap overlap);

struct ProductPlan {
  // `k` and `n` give the sizes and their units. In a convolution, W has `taps` rows for each column of X.
  ProductPlan(const Place& place, const Roles& roles, const Split& k, const Split& n, Index taps = 1);

  // As stored.
  Layout x;
  Layout y;
  Range x_features;  // this rank's
  Range y_features;
  Split w_rows;  // ZeRO splits it further over `sharding`
  Split w_cols;

  Layout multiplied;  // how the rows of X and Y are split during the matmul
  Axes w_whole;       // split those rows and keep W whole, and so must sum its gradient
  Axes w_split;       // split those rows and store W split on K, and so must gather it
  UnsplitOperand x_exchange;
  UnsplitOperand y_exchange;
  bool adds_bias;  // one rank does, of those whose results are summed
};

// How the residual stream is split: as the first product of a pair takes it, and as the second leaves it.
Layout residual_layout(const Place& place);

}  // namespace vit
