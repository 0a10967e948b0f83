#include "lib/parallel/vocabulary.hpp"

#include <utility>

namespace vit {

VocabularyTable::VocabularyTable(Context& context, MatmulPlan plan, const Parameter& weight)
    : context_(context),
      plan_(std::move(plan)),
      tokens_(context.place.shard(plan_.w_cols)),
      weight_(context, weight),
      x_(context, plan_.multiplied, plan_.x_exchange),
      terms_(context.groups.over(plan_.y_exchange.axes())),
      loss_(context, {plan_.multiplied.samples, plan_.multiplied.tokens, plan_.w_cols.axes}, plan_.w_cols.size()) {}

Tensor VocabularyTable::take_x(const Rows& rows) const {
  return context_.scratch().take(plan_.x.shard(context_.place, rows).size(), plan_.x_features.size(), context_.compute);
}

// One rank holds each token, and the others add zeros.
Tensor VocabularyTable::look_up(const Rows& rows, const Sample* samples) const {
  const Tensor x = take_x(rows);
  const Tensor term = x_.term(rows, x);
  context_.run(Lookup{weight_.operand(), samples, tokens_.begin, term});
  return x_.finish_reduce(x_.start_reduce(rows, term, x));
}

void VocabularyTable::look_up_backward(const Rows& rows, const Sample* samples, const Tensor& dx,
                                       Index padding_token) const {
  const Arena::Scope scope(context_.scratch());
  const Tensor gathered = x_.finish_gather(x_.start_gather(rows, dx, context_.scratch()));
  const auto [d_table, accumulate] = weight_.open_gradient();
  if (!accumulate) context_.run(Zero{d_table});
  context_.run(LookupBackward{gathered, samples, tokens_.begin, d_table, padding_token});
  weight_.close_gradient();
}

// The ranks that share some rows must cut them alike, so the largest share of the vocabulary decides.
Index VocabularyTable::rows_at_once() const {
  constexpr Index kMostLogits = Index{1} << 23U;
  constexpr Index kLeastRows = 256;  // with fewer, reading the table and its gradient takes longer than the matmuls
  const Index tokens = ceil_div(plan_.w_cols.size(), context_.place.mesh().size(plan_.w_cols.axes));
  return std::max(kLeastRows, kMostLogits / tokens);
}

// Slices may have different numbers of chunks, so none gives the others a turn within the loop.
Tensor VocabularyTable::predict(const Rows& rows, const Sample* samples, const Tensor& x, Gradients gradients,
                                double smoothing) const {
  Arena& scratch = context_.scratch();
  const bool gives_dx = gradients == Gradients::table_and_x;
  const bool trains = gradients != Gradients::none && !weight_.is_frozen();
  const Tensor dx = gives_dx ? take_x(rows) : Tensor{};
  const Tensor dx_term = gives_dx ? x_.term(rows, dx) : Tensor{};
  {
    const Arena::Scope scope(scratch);
    const Tensor gathered = x_.finish_gather(x_.start_gather(rows, x, scratch));
    const Tensor table = weight_.operand();
    const auto [d_table, accumulate] = trains ? weight_.open_gradient() : Scatterer::Target{{}, true};
    if (gathered.rows == 0 && !accumulate) context_.run(Zero{d_table});
    const Index step = rows_at_once();
    for (Index first = 0; first < gathered.rows; first += step) {
      const Arena::Scope chunk_scope(scratch);
      const Range chunk{first, std::min(first + step, gathered.rows)};
      const Tensor logits = scratch.take(chunk.size(), tokens_.size(), DType::f32);
      const Tensor d_logits =
          context_.compute == DType::f32 ? logits : scratch.take(logits.rows, logits.cols, context_.compute);
      context_.run(
          MatMul{.a = gathered.row_range(chunk), .b = table, .out = logits, .b_is_weight = weight_.is_stored()});
      terms_.run(all_reduce(logits));
      loss_.run(logits, samples + first, smoothing, d_logits);
      if (gives_dx) {
        context_.run(MatMul{.a = d_logits,
                            .b = table,
                            .out = dx_term.row_range(chunk),
                            .transpose_b = true,
                            .b_is_weight = weight_.is_stored()});
      }
      if (!trains) continue;
      context_.run(MatMul{.a = gathered.row_range(chunk),
                          .b = d_logits,
                          .out = d_table,
                          .transpose_a = true,
                          .accumulate = accumulate || first > 0});
    }
  }
  if (trains) weight_.close_gradient();
  return gives_dx ? x_.finish_reduce(x_.start_reduce(rows, dx_term, dx)) : Tensor{};
}

}  // namespace vit
