// What one rank stores, multiplies and sends for Y[R,N] = X[R,K] W[K,N], worked out from the mode's roles.
#pragma once

#include <vector>

#include "lib/mesh/conv_strategies.hpp"
#include "lib/mesh/mesh.hpp"
#include "lib/parallel/layout.hpp"
#include "lib/parallel/parameter_spec.hpp"

namespace vit {

// An operand that the axes of one role leave unsplit: X for N, and Y for K. Going into the matmul it is gathered,
// and coming out of it, as Y and dX do, it is summed.
struct UnsplitOperand {
  // The axes, by what each of their ranks stores of the operand.
  Axes whole;        // all of it
  Axes on_samples;   // a share of its samples
  Axes on_tokens;    // a share of its tokens
  Axes on_features;  // a share of its features

  Index units = 0;  // how many units of features the rank multiplies
  Index unit = 1;   // features that stay together, such as a head's

  Axes split_axes() const { return on_samples + on_tokens + on_features; }
  Axes axes() const { return whole + split_axes(); }
};

// What each axis does in one matmul. An axis that is not named repeats the work.
struct Roles {
  Axes tokens;                                // split the tokens, and keep W whole
  std::vector<std::pair<Axis, Duty>> duties;  // outermost first
};

// Where a convolution's windows overlap, a share of the positions is not enough, and `sep` splits samples instead.
enum class Overlap : std::uint8_t { none, windows };

Roles mode_roles(const Mesh& mesh, Half half);
Roles conv_roles(const Mesh& mesh, const ConvStrategy& strategy, Overlap overlap);

struct MatmulPlan {
  // `k` and `n` give the sizes and their units. In a convolution, W has `taps` rows for each column of X.
  MatmulPlan(const Place& place, const Roles& roles, const Split& k, const Split& n, Index taps = 1);

  ParameterSpec weight_spec(const std::string& name) const {
    return {name, ParameterSpec::Kind::matrix, w_rows, w_cols, w_whole, w_split};
  }
  ParameterSpec bias_spec(const std::string& name) const {
    return {name, ParameterSpec::Kind::vector, {}, w_cols, multiplied.row_axes()};
  }

  // How the operands are split where they are stored.
  Layout x;
  Layout y;
  Range x_features;  // the features that this rank stores
  Range y_features;
  Split w_rows;  // ZeRO splits it further over `sharding`
  Split w_cols;

  Layout multiplied;  // how the rows of X and Y are split during the matmul
  Axes w_whole;       // axes that split those rows and keep W whole, so they all-reduce its gradient
  Axes w_split;       // axes that split those rows and store W split on K, so they gather it
  UnsplitOperand x_exchange;
  UnsplitOperand y_exchange;
  bool adds_bias;  // true on one of the ranks whose results are summed
};

// How the residual stream is split: as the first matmul of a pair takes it, and as the second leaves it.
Layout residual_layout(const Place& place);

// How a classifier's logits are split: as the first matmul of a pair leaves them.
Layout logits_layout(const Place& place);

}  // namespace vit
