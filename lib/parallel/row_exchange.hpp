#pragma once

#include "lib/parallel/context.hpp"
#include "lib/parallel/product_plan.hpp"

namespace vit {

// Takes an operand that one role leaves unsplit between the rows that a rank stores and the rows that it multiplies.
// Gathering and summing are each other's backward: X and dY are gathered, and Y and dX are summed.
class RowExchange {
 public:
  RowExchange(Context& context, const Layout& multiplied, const UnsplitOperand& plan);

  bool is_local() const { return whole_.size() == 1 && split_.size() == 1; }  // so that nothing is exchanged

  Tensor gather(const Rows& rows, const Tensor& stored) const;

  // Where this rank's term of the sum goes: `stored` itself if that will do, and otherwise f32 scratch.
  Tensor term(const Rows& rows, const Tensor& stored, bool needs_f32) const;

  // Other work may come between these two.
  struct Sum {
    Pending pending;
    Tensor piece;
  };
  Sum start_sum(const Rows& rows, const Tensor& term) const;
  void finish(Sum sum, const Tensor& stored) const;

 private:
  enum class Order : std::uint8_t { by_member, by_sample };

  Index share_unit(const Rows& multiplied) const {
    return (on_tokens_ ? multiplied.samples : multiplied.tokens).size();
  }
  Tensor reorder(const Rows& multiplied, const Tensor& from, Order order) const;

  Context& context_;
  Layout multiplied_;
  Group& whole_;
  Group& split_;
  bool on_tokens_;
};

}  // namespace vit
