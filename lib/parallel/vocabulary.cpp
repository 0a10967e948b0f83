#include "lib/parallel/vocabulary.hpp"

namespace vit {
namespace {

// The head's matmuls round a rank's tokens up to this, which aligns each row of logits to 16 bytes. The table's spare
// rows hold finite values, and their logits get a gradient of zero.
constexpr Index kTokenMultiple = 8;

Tensor with_spare_rows(const Tensor& table) {
  return {table.data, table.dtype, round_up(table.rows, kTokenMultiple), table.cols};
}

}  // namespace

ParameterSpec VocabularyTable::spec(const Place& place, const std::string& name, Index vocabulary, Index features) {
  const MatmulPlan plan = WholeRows::plan_at(place, features);
  return {.name = name,
          .kind = ParameterSpec::Kind::matrix,
          .rows = {vocabulary, 1, WholeRows::free_axes(place) + plan.w_split, plan.w_rows.inner},
          .cols = {features},
          .summed = plan.w_whole,
          .gathered = plan.w_split,
          .initial = {.by_column = true},
          .hub = {.transposed = false},
          .row_multiple = kTokenMultiple};
}

VocabularyTable::VocabularyTable(Context& context, const Parameter& weight)
    : context_(context),
      rows_(context, weight.spec.cols.size()),
      vocabulary_{weight.spec.rows.size(), 1, WholeRows::free_axes(context.place)},
      tokens_(context.place.shard(vocabulary_)),
      weight_(context, weight),
      loss_(context, {rows_.plan().multiplied.samples, rows_.plan().multiplied.tokens, vocabulary_.axes},
            vocabulary_.size()) {}

// One rank holds each token, and the others add zeros.
Tensor VocabularyTable::look_up(const Rows& rows, const Tensor& tokens) const {
  const Tensor term = rows_.take_term(rows);
  context_.run(Lookup{weight_.operand(), tokens, tokens_.begin, term});
  return rows_.reduce(rows, term);
}

void VocabularyTable::look_up_backward(const Rows& rows, const Tensor& tokens, const Tensor& dx,
                                       Index padding_token) const {
  if (weight_.is_frozen()) return;
  const Arena::Scope scope(context_.scratch());
  const Tensor gathered = rows_.gather(rows, dx);
  const auto [d_table, accumulate] = weight_.open_gradient();
  if (!accumulate) context_.run(Zero{d_table});
  context_.run(LookupBackward{gathered, tokens, tokens_.begin, d_table, padding_token});
  weight_.close_gradient();
}

// Each chunk reads the table twice and rewrites its gradient, so a GPU takes thousands of rows, while a CPU takes what
// its caches hold. The ranks that share some rows must cut them alike, so the largest share of the vocabulary decides.
// The number is even, and an evaluation's wider logits take half of it, so that they fit in the memory of training's.
Index VocabularyTable::rows_at_once(Index rows, DType logits) const {
  constexpr Index kCachedLogits = Index{1} << 23U;
  constexpr Index kLeastCpuRows = 256;
  const Index tokens = ceil_div(vocabulary_.size(), context_.place.mesh().size(vocabulary_.axes));
  const Index most = std::max(context_.on_gpu ? context_.logit_rows : kLeastCpuRows, kCachedLogits / tokens);
  return round_up(std::min(most, rows), 2) * size_of(context_.result_type()) / size_of(logits);
}

// Slices may have different numbers of chunks, so none gives the others a turn within the loop.
Tensor VocabularyTable::predict(const Rows& rows, const Target* targets, const Tensor& x, Gradients gradients,
                                double smoothing, float* predictions) const {
  Arena& scratch = context_.scratch();
  const bool evaluates = gradients == Gradients::none;
  const bool gives_dx = gradients == Gradients::table_and_x;
  const bool trains = !evaluates && !weight_.is_frozen();
  const Tensor dx_term = gives_dx ? rows_.take_term(rows) : Tensor{};
  {
    const Arena::Scope scope(scratch);
    const Tensor gathered = rows_.gather(rows, x);
    const Tensor table = with_spare_rows(weight_.operand());
    const auto [d_table, accumulate] = trains ? weight_.open_gradient() : Scatterer::Target{{}, true};
    if (gathered.rows == 0 && !accumulate) context_.run(Zero{d_table});

    const DType dtype = evaluates ? DType::f32 : context_.result_type();
    const Index step = rows_at_once(gathered.rows, dtype);
    const Tensor all_logits = scratch.take(step, table.rows, dtype);
    const Tensor all_gradients =
        evaluates || dtype == context_.compute ? all_logits : scratch.take(step, table.rows, context_.compute);
    const Range real{0, tokens_.size()};
    for (Index first = 0; first < gathered.rows; first += step) {
      const Range chunk{first, std::min(first + step, gathered.rows)};
      const Tensor logits = all_logits.row_range({0, chunk.size()});
      const Tensor d_logits = all_gradients.row_range({0, chunk.size()});
      context_.run(MatMul{.a = gathered.row_range(chunk),
                          .b = table,
                          .out = logits,
                          .transpose_b = true,
                          .b_is_weight = weight_.is_stored()});
      loss_.run(logits.col_range(real), targets + first, smoothing, evaluates ? Tensor{} : d_logits.col_range(real),
                predictions != nullptr ? predictions + first : nullptr);
      if (evaluates) continue;
      if (real.end < table.rows) context_.run(Zero{d_logits.col_range({real.end, table.rows})});
      if (gives_dx)
        context_.run(
            MatMul{.a = d_logits, .b = table, .out = dx_term.row_range(chunk), .b_is_weight = weight_.is_stored()});
      if (!trains) continue;
      context_.run(MatMul{.a = d_logits,
                          .b = gathered.row_range(chunk),
                          .out = with_spare_rows(d_table),
                          .transpose_a = true,
                          .accumulate = accumulate || first > 0});
    }
  }
  if (trains) weight_.close_gradient();
  return gives_dx ? rows_.reduce(rows, dx_term) : Tensor{};
}

}  // namespace vit
