#pragma once

#include "lib/parallel/exchange.hpp"

namespace vit {

// Takes the residual stream to whole vectors of the rows that a rank multiplies, and terms of those back. The tensor
// axes that split a first matmul's K or N then hold the same rows, and are free to split something else: a vocabulary,
// or an expert's hidden units. `rows` are the whole slice's, and results are from scratch.
class WholeRows {
 public:
  static MatmulPlan plan_at(const Place& place, Index features);  // of that first matmul
  static Axes free_axes(const Place& place);

  WholeRows(Context& context, Index features);

  const MatmulPlan& plan() const { return plan_; }
  Rows own(const Rows& rows) const { return plan_.multiplied.shard(context_.place, rows); }
  DType term_type() const { return term_type_; }

  Tensor gather(const Rows& rows, Tensor x) const;
  Tensor take_term(const Rows& rows) const { return context_.scratch().take(own(rows).size(), features_, term_type_); }
  Tensor reduce(const Rows& rows, Tensor term) const;

 private:
  // One step of the way.
  struct Hop {
    Exchange exchange;
    Index stored_features;
  };

  Context& context_;
  MatmulPlan plan_;
  Index features_;
  DType term_type_;
  std::vector<Hop> hops_;
};

}  // namespace vit
