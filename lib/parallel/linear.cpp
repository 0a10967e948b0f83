#include "lib/parallel/linear.hpp"

#include "lib/parallel/local_product.hpp"

namespace vit {

Linear::Linear(Context& context, const std::string& name, const ProductPlan& plan, const std::optional<Sliding>& window)
    : context_(context),
      plan_(plan),
      window_(window),
      weight_(context, {name + ".weight", ParameterSpec::Kind::matrix, plan_.w_rows, plan_.w_cols, plan_.w_whole}),
      bias_(context.parameters.add(
          {name + ".bias", ParameterSpec::Kind::bias, {}, plan_.w_cols, plan_.multiplied.row_axes()})),
      x_rows_(context, plan_.multiplied, plan_.x_rows),
      y_rows_(context, plan_.multiplied, plan_.y_rows),
      x_group_(context.groups.over(plan_.x_panels.axes)),
      w_group_(context.groups.over(plan_.w_panels.axes)) {}

// Y = the sum over panels p of X_p W_p
Tensor Linear::forward(const Rows& rows, const Tensor& x, Arena& home, DType dtype, const Epilogue& epilogue) const {
  const Tensor y = take_y(rows, home, dtype);
  const Arena::Scope scope(context_.scratch);
  PanelReader w_panels(context_, w_side(weight_.operand()));
  PanelReader x_panels(context_, x_side(x_rows_.gather(input_rows(rows), x)));
  const Tensor term = y_rows_.term(rows, y, panels() > 1);
  const bool fused = y_rows_.is_local() && term.dtype == y.dtype;
  for (std::size_t p = 0; p < panels(); ++p) {
    multiply(context_,
             {.a = x_panels.read(p),
              .b = w_panels.read(p),
              .out = term,
              .bias = p == 0 && plan_.adds_bias ? bias_.value : Tensor{},
              .accumulate = p > 0,
              .b_is_weight = reads_stored_weight(),
              .epilogue = fused && p + 1 == panels() ? epilogue : Epilogue{}},
             window_);
  }
  y_rows_.finish(y_rows_.start_sum(rows, term), y);
  if (!fused) run_epilogue(epilogue, y, [this](const Op& op) { context_.run(op); });
  return y;
}

Tensor Linear::backward(const Rows& rows, const Tensor& x, const Tensor& dy, DType dtype, Stash* stash,
                        const Epilogue& epilogue) const {
  const Tensor dx = context_.scratch.take(x.rows, x.cols, dtype);
  const Arena::Scope scope(context_.scratch);
  const Tensor gathered_dy = y_rows_.gather(rows, dy);
  const Tensor term = x_rows_.term(input_rows(rows), dx, false);
  const bool fused = x_rows_.is_local() && x_group_.size() == 1 && panels() == 1;
  backward_input(gathered_dy, term, fused ? epilogue : Epilogue{});
  const RowExchange::Sum sum = x_rows_.start_sum(input_rows(rows), term);  // travels during the next product
  stash != nullptr ? stash->add(*this, rows, x, dy) : backward_weight(rows, x, gathered_dy);
  x_rows_.finish(sum, dx);
  if (!fused) run_epilogue(epilogue, dx, [this](const Op& op) { context_.run(op); });
  return dx;
}

void Linear::backward_parameters(const Rows& rows, const Tensor& x, const Tensor& dy, Stash* stash) const {
  const Arena::Scope scope(context_.scratch);
  stash != nullptr ? stash->add(*this, rows, x, dy) : backward_weight(rows, x, y_rows_.gather(rows, dy));
}

// dX_p = dY W_p'
void Linear::backward_input(const Tensor& gathered_dy, const Tensor& term, const Epilogue& epilogue) const {
  const Arena::Scope scope(context_.scratch);
  PanelReader w_panels(context_, w_side(weight_.operand()));
  PanelSummer dx_panels(context_, x_side(term), PanelSummer::Into::overwrite);
  for (std::size_t p = 0; p < panels(); ++p) {
    dx_panels.add(p,
                  {.a = gathered_dy,
                   .b = w_panels.read(p),
                   .transpose_b = true,
                   .b_is_weight = reads_stored_weight(),
                   .epilogue = epilogue},
                  window_);
  }
}

// dW_p += X_p' dY. X is gathered again, because keeping it would give back the memory that splitting it saves.
void Linear::backward_weight(const Rows& rows, const Tensor& x, const Tensor& gathered_dy) const {
  const Arena::Scope scope(context_.scratch);
  PanelReader x_panels(context_, x_side(x_rows_.gather(input_rows(rows), x)));
  const Tensor dw = weight_.accumulator();
  PanelSummer dw_panels(context_, w_side(dw), PanelSummer::Into::accumulate);
  // The ranks that split K each work out the bias's gradient, and must agree to the bit. A matmul's order of summing
  // depends on its shape, so it can do that only where their shares are equal.
  const UnsplitOperand& y = plan_.y_rows;
  const bool fused = plan_.w_rows.count % context_.place.mesh().size(y.whole + y.on_samples + y.on_tokens) == 0;
  if (!fused) context_.run(ColumnSum{gathered_dy, bias_.grad});
  for (std::size_t p = 0; p < panels(); ++p) {
    const Tensor b_sums = fused && p == 0 ? bias_.grad : Tensor{};
    dw_panels.add(p, {.a = x_panels.read(p), .b = gathered_dy, .transpose_a = true, .b_sums = b_sums}, window_);
  }
  weight_.settle(dw);
}

// Copies, so that the microbatch's tape is free once its input gradient is done.
void Stash::add(const Linear& layer, const Rows& rows, const Tensor& x, const Tensor& dy) {
  items_.push_back({&layer, rows, keep(x), keep(dy)});
}

Tensor Stash::keep(const Tensor& tensor) {
  const Tensor copy = arena_.take(tensor.rows, tensor.cols, tensor.dtype);
  backend_.run(Copy{.from = tensor, .to = copy});
  return copy;
}

void Stash::finish() {
  for (const Item& item : items_) item.layer->backward_parameters(item.rows, item.x, item.dy, nullptr);
  items_.clear();
  arena_.clear();
}

}  // namespace vit
