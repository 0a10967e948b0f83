#pragma once

#include "lib/parallel/loss.hpp"
#include "lib/parallel/weight.hpp"
#include "lib/parallel/whole_rows.hpp"

namespace vit {

// A language model's table, W[vocabulary, features]. A rank multiplies whole vectors of a part of the vocabulary, which
// is split over all the axes that split a first matmul's K or N. So in every mode X travels, and the logits never do.
//
// The head is logits = X W'. The embedding is its backward: with a one-hot dY, dX = dY W is each token's vector,
// already laid out as the residual stream. So one layout serves both, and a tied table needs no second one.
//
// `rows` are the whole slice's. `tokens` and `targets` have an entry for each row that this rank multiplies.
class VocabularyTable {
 public:
  // How the table's parameter is split.
  static ParameterSpec spec(const Place& place, const std::string& name, Index vocabulary, Index features);

  VocabularyTable(Context& context, const Parameter& weight);

  Range multiplied_samples(Range all) const { return rows_.own({all, {}}).samples; }

  // The tokens' vectors. The result is from scratch.
  Tensor look_up(const Rows& rows, const Tensor& tokens) const;
  void look_up_backward(const Rows& rows, const Tensor& tokens, const Tensor& dx, Index padding_token) const;

  // Adds the loss of the targets to the totals, and returns dX from scratch if that is among the gradients. A
  // frozen table gets none. It works through the rows in chunks, so no rank ever holds all their logits.
  enum class Gradients : std::uint8_t { none, table, table_and_x };
  Tensor predict(const Rows& rows, const Target* targets, const Tensor& x, Gradients gradients, double smoothing,
                 float* predictions) const;  // as in CrossEntropy

 private:
  Index rows_at_once(Index rows, DType logits) const;

  Context& context_;
  WholeRows rows_;
  Split vocabulary_;
  Range tokens_;  // this rank's part of it
  Weight weight_;
  Loss loss_;
};

}  // namespace vit
