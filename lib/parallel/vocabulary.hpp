#pragma once

#include "lib/parallel/exchange.hpp"
#include "lib/parallel/loss.hpp"
#include "lib/parallel/weight.hpp"

namespace vit {

// A language model's table, W[features, vocabulary], which is split as the weight of any first matmul is.
//
// The head is that matmul: logits = X W. The embedding is its backward: with a one-hot dY, dX = dY W' is each token's
// vector, already laid out as the residual stream. So one layout serves both, and a tied table needs no second one.
//
// `rows` are the whole slice's. `samples` has an entry for each row that this rank multiplies.
class VocabularyTable {
 public:
  // It borrows its parameter, which `plan.weight_spec` describes.
  VocabularyTable(Context& context, MatmulPlan plan, const Parameter& weight);

  const MatmulPlan& plan() const { return plan_; }

  // The vectors of the samples' inputs. The result is from scratch.
  Tensor look_up(const Rows& rows, const Sample* samples) const;
  void look_up_backward(const Rows& rows, const Sample* samples, const Tensor& dx, Index padding_token) const;

  // Adds the loss of the samples' labels to the totals, and returns dX from scratch if that is among the gradients. A
  // frozen table gets none. It works through a few rows at a time, so no rank ever holds all their logits.
  enum class Gradients : std::uint8_t { none, table, table_and_x };
  Tensor predict(const Rows& rows, const Sample* samples, const Tensor& x, Gradients gradients, double smoothing) const;

 private:
  Tensor take_x(const Rows& rows) const;
  Index rows_at_once() const;

  Context& context_;
  MatmulPlan plan_;
  Range tokens_;  // this rank's part of the vocabulary
  Weight weight_;
  Exchange x_;
  Group& terms_;  // the ranks that split the features, and so add up their logits
  Loss loss_;
};

}  // namespace vit
