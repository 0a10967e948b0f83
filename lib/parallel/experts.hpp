#pragma once

#include "lib/parallel/weight.hpp"
#include "lib/parallel/whole_rows.hpp"

namespace vit {

// A layer's experts, which are one wide MLP of whose hidden units each token uses a few groups. `ep` splits the groups,
// and the tensor axes the units within each.
//
// The replicas along `ep` gather all their tokens. Each runs the experts that it holds, and the terms are summed on
// their way back. So every collective has a fixed size whatever the routing, and no token is dropped.
//
// Tensors have whole vectors of this replica's tokens. `room` is the most tokens that any replica has.
class Experts {
 public:
  struct Saved {
    GatedSwiGlu hidden;
    Index room;
  };

  // How a matrix is split, if each expert's is [features, width x columns].
  static ParameterSpec spec(const Place& place, const std::string& name, Index experts, Index features, Index width,
                            Index columns);

  // The columns of `up` alternate between gate and value. `down` is transposed.
  Experts(Context& context, const Parameter& up, const Parameter& down, DType term_type);

  // Forward has two parts, because backward needs only the first. The second gives this rank's term of the result.
  Saved activate(const Tensor& x, const Tensor& routes, Index room, Arena& tape) const;
  Tensor output(const Saved& saved, Index tokens) const;

  // Both are terms, which the tensor axes have yet to add up. Like `output`, they are from scratch.
  struct Gradients {
    Tensor dx;
    Tensor d_log_gates;
  };
  Gradients backward(const Saved& saved, const Tensor& x, const Tensor& dy) const;

 private:
  Tensor gather(const Tensor& own, Index room, Arena& home) const;
  Tensor reduce(const Tensor& all, Index tokens) const;
  void dispatch(const Saved& saved, const Tensor& own, const Tensor& sorted) const;
  Tensor take_sorted(const Saved& saved, Index cols) const;
  void add_gradient(const Weight& weight, const Saved& saved, const Tensor& a, const Tensor& b) const;

  Context& context_;
  Group& peers_;
  Index all_experts_;
  Range experts_;
  Index features_;
  Index width_;  // this rank's hidden units of each expert
  DType term_type_;
  Weight up_;
  Weight down_;
};

}  // namespace vit
