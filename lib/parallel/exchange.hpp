#pragma once

#include "lib/parallel/context.hpp"
#include "lib/parallel/matmul_plan.hpp"

namespace vit {

// Takes an activation that one role leaves unsplit between the shard that a rank stores and the one that it multiplies.
// Gathering and summing are each other's backward: X and dY are gathered, and Y and dX are summed.
// Other work may come between a start and its finish. Buffers are taken from scratch.
class Exchange {
 public:
  struct Transfer {
    Rows rows;      // that this rank multiplies
    Tensor tensor;  // what the finish gives
    Tensor packed;  // what travels
    Pending pending;
  };

  Exchange(Context& context, Layout multiplied, const UnsplitOperand& plan);

  bool is_local() const { return whole_.size() == 1 && split_.size() == 1; }  // so that nothing is exchanged
  bool gathers() const { return split_.size() > 1; }

  // The result is taken from `home`.
  Transfer start_gather(const Rows& rows, const Tensor& stored, Arena& home) const;
  Tensor finish_gather(const Transfer& gather) const;

  // Where this rank's term of the sum goes: `stored` itself if that will do.
  Tensor term(const Rows& rows, const Tensor& stored) const;

  // The result is shaped as `stored`, and may be in other memory and of another type.
  Transfer start_reduce(const Rows& rows, const Tensor& term, const Tensor& stored) const;
  Tensor finish_reduce(const Transfer& sum) const;

 private:
  enum class Order : std::uint8_t { packed, multiplied };

  Index cols() const { return plan_.units * plan_.unit; }
  Tensor packed_for(const Rows& rows, const Tensor& tensor) const;
  void reorder(const Rows& rows, const Tensor& tensor, const Tensor& packed, Order wanted) const;

  Context& context_;
  Layout multiplied_;
  UnsplitOperand plan_;
  Group& whole_;
  Group& split_;
};

}  // namespace vit
