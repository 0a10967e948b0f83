#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/parallel/panels.hpp"
#include "lib/parallel/row_exchange.hpp"
#include "lib/parallel/weight.hpp"

namespace vit {

class Stash;

// The one sharded product, Y = X W + b. Its plan makes it 1D, 2D, 2.5D or 3D.
// X and dY are in the compute type. Tensors are the rank's shards, in the layouts that the plan gives, and `rows` are
// the whole microbatch's, those of Y. With a window it is a convolution, whose tokens are positions, and whose Y and dX
// are f32.
class Linear {
 public:
  Linear(Context& context, const std::string& name, const ProductPlan& plan, const std::optional<Sliding>& window);
  Linear(Context& context, const std::string& name, Half half, const Split& k, const Split& n)
      : Linear(context, name, {context.place, mode_roles(context.place.mesh(), half), k, n}, std::nullopt) {}

  const ProductPlan& plan() const { return plan_; }

  // Room for this rank's shard of Y.
  Tensor take_y(const Rows& rows, Arena& home, DType dtype) const {
    return home.take(plan_.y.shard(context_.place, rows).size(), weight_.cols(), dtype);
  }

  // Takes Y from `home`. An epilogue is part of the last matmul if that completes Y, and otherwise runs after the sum.
  Tensor forward(const Rows& rows, const Tensor& x, Arena& home, DType dtype, const Epilogue& epilogue = {}) const;

  // Takes dX from scratch, and runs the epilogue on it. With a stash, the parameters' gradients are left for later.
  Tensor backward(const Rows& rows, const Tensor& x, const Tensor& dy, DType dtype, Stash* stash,
                  const Epilogue& epilogue = {}) const;

  // For a layer whose input needs no gradient, and for a stash.
  void backward_parameters(const Rows& rows, const Tensor& x, const Tensor& dy, Stash* stash) const;

 private:
  void backward_input(const Tensor& gathered_dy, const Tensor& term, const Epilogue& epilogue) const;
  void backward_weight(const Rows& rows, const Tensor& x, const Tensor& gathered_dy) const;

  PanelSource x_side(const Tensor& x) const { return {plan_.x_panels, x_group_, x, PanelSource::KDim::cols}; }
  PanelSource w_side(const Tensor& w) const { return {plan_.w_panels, w_group_, w, PanelSource::KDim::rows}; }
  Rows input_rows(const Rows& rows) const { return window_ ? Rows{rows.samples, {0, window_->inputs()}} : rows; }
  std::size_t panels() const { return plan_.w_panels.panels.size(); }
  bool reads_stored_weight() const { return weight_.is_kept() && w_group_.size() == 1; }

  Context& context_;
  ProductPlan plan_;
  std::optional<Sliding> window_;
  Weight weight_;
  const Parameter& bias_;
  RowExchange x_rows_;
  RowExchange y_rows_;
  Group& x_group_;
  Group& w_group_;
};

// The operands of weight gradients that a zero-bubble schedule puts off, to fill time that a stage would spend idle.
class Stash {
 public:
  Stash(Backend& backend, Index capacity) : backend_(backend), arena_(backend, capacity) {}

  void add(const Linear& layer, const Rows& rows, const Tensor& x, const Tensor& dy);
  void finish();
  Index peak() const { return arena_.peak(); }

 private:
  struct Item {
    const Linear* layer;
    Rows rows;
    Tensor x;
    Tensor dy;
  };

  Tensor keep(const Tensor& tensor);

  Backend& backend_;
  Arena arena_;
  std::vector<Item> items_;
};

}  // namespace vit
