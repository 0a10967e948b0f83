#pragma once

#include "lib/parallel/context.hpp"

namespace vit {

// A matrix as its matmul sees it: with all the rows that the rank multiplies, however few of them it stores.
//
// A microbatch's slices share what travels. The first slice fetches it and the last hands it on. They yield before
// each use, so that the first cannot move on to the next matrix while others still need this one's buffer.
// That relies on every slice passing the same yields, even an empty one, and on using a buffer before the next yield.
class Weight {
 public:
  Weight(Context& context, const Parameter& parameter) : context_(context), parameter_(parameter) {}

  bool is_stored() const { return !context_.gatherer.active(); }  // so that nothing has to be gathered

  bool is_frozen() const { return parameter_.spec.training.frozen; }

  Tensor operand() const {
    if (!is_stored()) context_.slices.yield();
    if (context_.slices.index() == 0) operand_ = context_.gatherer.gather(parameter_);
    return operand_;
  }

  // Where a slice's gradient goes. `close_gradient` follows once it is there.
  Scatterer::Target open_gradient() const {
    if (context_.scatterer.active()) context_.slices.yield();
    if (context_.slices.index() > 0) return {gradient_, true};
    const Scatterer::Target target = context_.scatterer.open(parameter_);
    gradient_ = target.gradient;
    return target;
  }

  void close_gradient() const {
    if (context_.slices.index() + 1 == context_.slices.count()) context_.scatterer.close(parameter_);
  }

 private:
  Context& context_;
  const Parameter& parameter_;
  mutable Tensor operand_;
  mutable Tensor gradient_;
};

}  // namespace vit
