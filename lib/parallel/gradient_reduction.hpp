#pragma once

#include "kernels/backend.hpp"
#include "lib/comm/group.hpp"

namespace vit {

// An all-reduce or a reduce-scatter of f32 gradients. Given a buffer of a 16-bit type, they travel in that.
class GradientReduction {
 public:
  GradientReduction() = default;
  explicit GradientReduction(const Tensor& wire) : wire_(wire) {}

  void start(Backend& backend, Group& group, Collective sum) {
    const auto own_part = [&] { return sum.kind == Collective::Kind::all_reduce ? sum.data : group.piece(sum); };
    result_ = own_part();
    if (wire_.given() && group.size() > 1) {
      const Copy rounding{.from = sum.data, .to = wire_.reshaped(sum.data.rows, sum.data.cols)};
      backend.run(rounding);
      sum.data = rounding.to;
    }
    arrived_ = own_part();
    pending_ = group.start(sum);
  }

  // This rank's part of the sum, in the type in which it travelled.
  Tensor wait() {
    pending_.wait();
    return arrived_;
  }

  // Leaves that part where the f32 gradients were.
  void finish(Backend& backend) {
    if (wait().dtype != result_.dtype) backend.run(Copy{.from = arrived_, .to = result_});
  }

 private:
  Tensor wire_;
  Tensor result_;
  Tensor arrived_;
  Pending pending_;
};

}  // namespace vit
