#include "lib/parallel/exchange.hpp"

#include <utility>

namespace vit {

Exchange::Exchange(Context& context, Layout multiplied, const UnsplitOperand& plan)
    : context_(context),
      multiplied_(std::move(multiplied)),
      plan_(plan),
      whole_(context.groups.over(plan.whole)),
      split_(context.groups.over(plan.split_axes())) {
  assert(plan.split_axes().size() <= 1);
}

Exchange::Transfer Exchange::start_gather(const Rows& rows, const Tensor& stored, Arena& home) const {
  if (!gathers()) return {.tensor = stored};
  const Rows own = multiplied_.shard(context_.place, rows);
  const Tensor gathered = home.take(own.size(), cols(), stored.dtype);
  const Collective gathering = all_gather(packed_for(own, gathered), 1);
  context_.run(Copy{.from = stored, .to = split_.piece(gathering).reshaped(stored.rows, stored.cols)});
  return {own, gathered, gathering.data, split_.start(gathering)};
}

Tensor Exchange::finish_gather(const Transfer& gather) const {
  if (!gather.packed.given()) return gather.tensor;
  context_.wait(split_, gather.pending);
  reorder(gather.rows, gather.tensor, gather.packed, Order::multiplied);
  return gather.tensor;
}

// Terms travel in the type of the result, unless the config wants them in f32.
Tensor Exchange::term(const Rows& rows, const Tensor& stored) const {
  const DType dtype = context_.parallel.reduce_activations_in_fp32 && !is_local() ? DType::f32 : stored.dtype;
  if (dtype == stored.dtype && !gathers()) return stored;
  return context_.scratch().take(multiplied_.shard(context_.place, rows).size(), cols(), dtype);
}

Exchange::Transfer Exchange::start_reduce(const Rows& rows, const Tensor& term, const Tensor& stored) const {
  if (!gathers()) return {.tensor = term, .pending = whole_.start(all_reduce(term))};
  const Rows own = multiplied_.shard(context_.place, rows);
  const Collective scattering = reduce_scatter(packed_for(own, term), 1);
  reorder(own, term, scattering.data, Order::packed);
  return {own, split_.piece(scattering).reshaped(stored.rows, stored.cols), scattering.data, split_.start(scattering)};
}

Tensor Exchange::finish_reduce(const Transfer& sum) const {
  context_.wait(gathers() ? split_ : whole_, sum.pending);
  if (gathers()) context_.run(whole_, all_reduce(sum.tensor));
  return sum.tensor;
}

// A collective wants each member's share in one piece. So what travels has a row for each sample, token or unit of
// features, whichever the members split. With samples, the tensor is in that order already.
Tensor Exchange::packed_for(const Rows& rows, const Tensor& tensor) const {
  if (!plan_.on_samples.empty()) return by_sample(tensor, rows);
  return plan_.on_tokens.empty()
             ? context_.scratch().take(plan_.units, plan_.unit * rows.size(), tensor.dtype)
             : context_.scratch().take(rows.tokens.size(), rows.samples.size() * cols(), tensor.dtype);
}

// In a view with a row for each sample, a share of the tokens is a range of columns, as one of the features always is.
void Exchange::reorder(const Rows& rows, const Tensor& tensor, const Tensor& packed, Order wanted) const {
  if (!plan_.on_samples.empty()) return;
  const bool on_tokens = !plan_.on_tokens.empty();
  const Tensor view = on_tokens ? by_sample(tensor, rows) : tensor;
  for (int member = 0; member < split_.size(); ++member) {
    const Range share = Range{0, packed.rows}.share(split_.size(), member);
    const Tensor spread = view.col_range(share.scaled(on_tokens ? cols() : plan_.unit));
    const Tensor piece = packed.row_range(share).reshaped(spread.rows, spread.cols);
    context_.run(wanted == Order::packed ? Copy{.from = spread, .to = piece} : Copy{.from = piece, .to = spread});
  }
}

}  // namespace vit
