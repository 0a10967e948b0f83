#include "lib/parallel/linear.hpp"

#include <utility>

#include "lib/parallel/local_matmul.hpp"

namespace vit {

Linear::Linear(Context& context, MatmulPlan plan, const Parameter& weight, const Parameter* bias,
               const std::optional<ConvGeometry>& window, std::shared_ptr<const Adapters> adapters)
    : context_(context),
      plan_(std::move(plan)),
      window_(window),
      weight_(context, weight),
      bias_(bias),
      adapters_(std::move(adapters)),
      x_(context, plan_.multiplied, plan_.x_exchange),
      y_(context, plan_.multiplied, plan_.y_exchange) {}

Linear::Input Linear::input(const Rows& rows, const Tensor& x, Arena& tape) const {
  if (!context_.parallel.keep_gathered.inputs || !needs_x_in_backward()) return x;
  const Arena::Scope scope(context_.scratch());
  return {x_.finish_gather(x_.start_gather(input_rows(rows), x, tape)), true};
}

// Y = X W + b
Tensor Linear::forward(const Rows& rows, const Input& x, Arena& home, DType dtype, const Epilogue& epilogue) const {
  const Tensor y = home.take(plan_.y.shard(context_.place, rows).size(), plan_.y_features.size(), dtype);
  const Arena::Scope scope(context_.scratch());
  const Tensor term = y_.term(rows, y);
  {
    const Arena::Scope operands(context_.scratch());
    const Tensor gathered_x = x_.finish_gather(start_gather(rows, x));
    const bool biased = bias_ != nullptr && plan_.adds_bias;
    multiply(context_,
             {.a = gathered_x,
              .b = weight_.operand(),
              .out = term,
              .bias = biased ? bias_->value : Tensor{},
              .b_is_weight = weight_.is_stored(),
              .epilogue = y_.is_local() && !adapters_ ? epilogue : Epilogue{},
              .rounded_bias = biased ? bias_->operand : Tensor{}},
             window_);
    if (adapters_) adapters_->add_to_y(rows, gathered_x, term, y_.is_local() ? epilogue : Epilogue{});
  }
  if (!y_.is_local()) complete(y_.finish_reduce(y_.start_reduce(rows, term, y)), y, epilogue);
  return y;
}

// dX = dY W'. X travels during that matmul, and dX during the weight's.
Tensor Linear::backward(const Rows& rows, const Input& x, const Tensor& dy, DType dtype, Stash* stash,
                        const Epilogue& epilogue) const {
  const Index x_rows = plan_.x.shard(context_.place, input_rows(rows)).size();
  const Tensor dx = context_.scratch().take(x_rows, plan_.x_features.size(), dtype);
  const Arena::Scope scope(context_.scratch());
  const Exchange::Transfer dy_gather = y_.start_gather(rows, dy, context_.scratch());
  const Exchange::Transfer x_gather =
      stash != nullptr || !needs_x_in_backward() ? Exchange::Transfer{} : start_gather(rows, x);
  const Tensor gathered_dy = y_.finish_gather(dy_gather);
  const Tensor term = x_.term(input_rows(rows), dx);
  multiply(context_,
           {.a = gathered_dy,
            .b = weight_.operand(),
            .out = term,
            .transpose_b = true,
            .b_is_weight = weight_.is_stored(),
            .epilogue = x_.is_local() && !adapters_ ? epilogue : Epilogue{}},
           window_);
  const Tensor d_low = adapters_ ? adapters_->low_rank_gradient(gathered_dy) : Tensor{};
  if (adapters_) adapters_->add_to_dx(rows, d_low, term, x_.is_local() ? epilogue : Epilogue{});
  const Exchange::Transfer sum = x_.start_reduce(input_rows(rows), term, dx);
  if (needs_x_in_backward())
    stash != nullptr ? stash->add(*this, rows, x, dy)
                     : backward_weight(rows, x_.finish_gather(x_gather), gathered_dy, d_low);
  if (!x_.is_local()) complete(x_.finish_reduce(sum), dx, epilogue);
  return dx;
}

void Linear::backward_parameters(const Rows& rows, const Input& x, const Tensor& dy, Stash* stash) const {
  if (!needs_x_in_backward()) return;
  if (stash != nullptr) return stash->add(*this, rows, x, dy);
  const Arena::Scope scope(context_.scratch());
  const Exchange::Transfer dy_gather = y_.start_gather(rows, dy, context_.scratch());
  const Tensor gathered_x = x_.finish_gather(start_gather(rows, x));
  const Tensor gathered_dy = y_.finish_gather(dy_gather);
  backward_weight(rows, gathered_x, gathered_dy, adapters_ ? adapters_->low_rank_gradient(gathered_dy) : Tensor{});
}

// dW += X' dY
void Linear::backward_weight(const Rows& rows, const Tensor& gathered_x, const Tensor& gathered_dy,
                             const Tensor& d_low) const {
  if (adapters_) adapters_->backward_weights(rows, gathered_x, gathered_dy, d_low);
  if (weight_.is_frozen()) return;
  // Ranks that split K each work out the bias's gradient, and must agree to the bit. A matmul cannot do that for them,
  // because its order of summing depends on its shape and on the number of threads.
  if (bias_ != nullptr && !y_.is_local()) context_.run(ColumnSum{gathered_dy, bias_->grad});
  const bool sums = bias_ != nullptr && y_.is_local();
  const auto [dw, accumulate] = weight_.open_gradient();
  multiply(context_,
           {.a = gathered_x,
            .b = gathered_dy,
            .out = dw,
            .transpose_a = true,
            .accumulate = accumulate,
            .b_sums = sums ? bias_->grad : Tensor{},
            .b_sums_are_zero = sums && context_.parameters.is_first_gradient(*bias_)},
           window_);
  weight_.close_gradient();
}

Exchange::Transfer Linear::start_gather(const Rows& rows, const Input& x) const {
  return x.gathered ? Exchange::Transfer{.tensor = x.tensor}
                    : x_.start_gather(input_rows(rows), x.tensor, context_.scratch());
}

// Brings a sum that has arrived into `result`, and runs the epilogue. A DropoutAdd needs no result, so it reads the
// sum.
void Linear::complete(const Tensor& sum, const Tensor& result, const Epilogue& epilogue) const {
  const bool reads_sum = std::holds_alternative<DropoutAdd>(epilogue);
  if (!reads_sum && sum.data != result.data) context_.run(Copy{.from = sum, .to = result});
  run_epilogue(epilogue, reads_sum ? sum : result, [this](const Op& op) { context_.run(op); });
}

// Copies, so that the microbatch's tape is free once its input gradient is done.
void Stash::add(const Linear& layer, const Rows& rows, const Linear::Input& x, const Tensor& dy) {
  items_.resize(context_.slices.count());
  items_[context_.slices.index()].push_back({&layer, rows, {keep(x.tensor), x.gathered}, keep(dy)});
}

Tensor Stash::keep(const Tensor& tensor) {
  const Tensor copy = arena_.take(tensor.rows, tensor.cols, tensor.dtype);
  context_.run(Copy{.from = tensor, .to = copy});
  return copy;
}

void Stash::finish() {
  context_.slices.run(static_cast<int>(items_.size()), [this](int slice) {
    for (const Item& item : items_[slice]) item.layer->backward_parameters(item.rows, item.x, item.dy, nullptr);
    items_[slice].clear();
  });
  arena_.clear();
}

}  // namespace vit
