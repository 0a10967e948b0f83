#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/parallel/adapters.hpp"
#include "lib/parallel/exchange.hpp"
#include "lib/parallel/weight.hpp"

namespace vit {

class Stash;

// The one sharded matmul, Y = X W + b. Its plan makes it 1D, 2D, 2.5D or 3D.
// X and dY are in the compute type. Tensors are the rank's shards, in the layouts that the plan gives, and `rows` are
// the whole microbatch's, those of Y. With a window it is a convolution, whose tokens are positions.
class Linear {
 public:
  // A shard of X as the rank stores it, which is gathered for each use, or else as it multiplies it.
  struct Input {
    Input(const Tensor& x = {}, bool is_gathered = false) : tensor(x), gathered(is_gathered) {}

    Tensor tensor;
    bool gathered;
  };

  // It borrows its parameters, which `plan.weight_spec` and `plan.bias_spec` describe. The bias and the adapters may be
  // null.
  Linear(Context& context, MatmulPlan plan, const Parameter& weight, const Parameter* bias,
         const std::optional<ConvGeometry>& window = {}, std::shared_ptr<const Adapters> adapters = {});

  const MatmulPlan& plan() const { return plan_; }

  bool needs_x_in_backward() const { return !weight_.is_frozen() || adapters_; }

  // X for both forward and backward. If the config keeps gathered inputs, it is gathered here, once, onto the tape.
  Input input(const Rows& rows, const Tensor& x, Arena& tape) const;

  // Takes Y from `home`. An epilogue is part of the matmul if that completes Y, and otherwise runs after the sum.
  Tensor forward(const Rows& rows, const Input& x, Arena& home, DType dtype, const Epilogue& epilogue = {}) const;

  // Takes dX from scratch, and runs the epilogue on it. With a stash, the parameters' gradients are left for later.
  Tensor backward(const Rows& rows, const Input& x, const Tensor& dy, DType dtype, Stash* stash,
                  const Epilogue& epilogue = {}) const;

  // For a layer whose input needs no gradient, and for a stash.
  void backward_parameters(const Rows& rows, const Input& x, const Tensor& dy, Stash* stash) const;

 private:
  void backward_weight(const Rows& rows, const Tensor& gathered_x, const Tensor& gathered_dy,
                       const Tensor& d_low) const;
  Exchange::Transfer start_gather(const Rows& rows, const Input& x) const;
  void complete(const Tensor& sum, const Tensor& result, const Epilogue& epilogue) const;

  Rows input_rows(const Rows& rows) const { return window_ ? Rows{rows.samples, {0, window_->inputs()}} : rows; }

  Context& context_;
  MatmulPlan plan_;
  std::optional<ConvGeometry> window_;
  Weight weight_;
  const Parameter* bias_;
  std::shared_ptr<const Adapters> adapters_;
  Exchange x_;
  Exchange y_;
};

// The operands of weight gradients that a zero-bubble schedule puts off, to fill time that a stage would spend idle.
class Stash {
 public:
  Stash(Context& context, Index capacity) : context_(context), arena_(context.backend, capacity) {}

  void add(const Linear& layer, const Rows& rows, const Linear::Input& x, const Tensor& dy);
  void finish();
  Index peak() const { return arena_.peak(); }

 private:
  struct Item {
    const Linear* layer;
    Rows rows;
    Linear::Input x;
    Tensor dy;
  };

  Tensor keep(const Tensor& tensor);

  Context& context_;
  Arena arena_;
  std::vector<std::vector<Item>> items_;  // for each slice
};

}  // namespace vit
