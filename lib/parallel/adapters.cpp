#include "lib/parallel/adapters.hpp"

#include "lib/base/checksum.hpp"

namespace vit {

std::shared_ptr<const Adapters> Adapters::make(Context& context, const MatmulPlan& plan, const ParameterSpec& weight) {
  if (!context.adapters) return nullptr;
  const AdapterRule& rule = *context.adapters;
  std::vector<AdapterSpec> specs = adapters_of(weight, rule.rank);
  std::erase_if(specs, [&](const AdapterSpec& spec) { return !rule.targets(spec.module); });
  if (specs.empty()) return nullptr;
  const auto adapters = std::make_shared<Adapters>(context, plan, rule, specs);
  context.parameters.add_derived(adapters);
  return adapters;
}

Adapters::Adapters(Context& context, const MatmulPlan& plan, const AdapterRule& rule,
                   const std::vector<AdapterSpec>& specs)
    : context_(context),
      multiplied_(plan.multiplied),
      scale_(rule.scale),
      dropout_{rule.dropout,
               {rule.seed, Purpose::adapter_dropout, static_cast<std::uint32_t>(checksum(specs[0].module) >> 40U)},
               context.state.row<StepState>(0)} {
  Range ranks;
  for (const AdapterSpec& spec : specs) {
    ranks = {ranks.end, ranks.end + rule.rank};
    modules_.push_back(
        {&context.parameters.add(spec.a), &context.parameters.add(spec.b), spec.cycle, spec.columns, ranks});
  }
  const Index inputs = modules_[0].a->rows.size();
  const Index outputs = context.place.shard(plan.w_cols).size();
  const Index width = round_up(ranks.end, 8);  // which aligns the rows to 16 bytes
  a_ = context.storage.take(inputs, width, context.compute);
  b_ = context.storage.take(width, outputs, context.compute);
  d_a_ = context.storage.take(inputs, width, DType::f32);
  d_b_ = context.storage.take(width, outputs, DType::f32);
}

void Adapters::refresh() {
  for (const Module& module : modules_) {
    const Tensor part = module.part_of(b_);
    context_.backend.run(Copy{module.a->value, a_.col_range(module.ranks)});
    context_.backend.run(Multiply{.a = module.b->value.reshaped(part.rows, part.cols), .to = part, .factor = scale_});
  }
}

void Adapters::pass_on_gradients() {
  for (const Module& module : modules_) {
    const Tensor part = module.part_of(d_b_);
    context_.run(Copy{d_a_.col_range(module.ranks), module.a->grad});
    context_.run(Multiply{.a = part, .to = module.b->grad.reshaped(part.rows, part.cols), .factor = scale_});
  }
  context_.run(Zero{d_a_});
  context_.run(Zero{d_b_});
}

// Without its tensors.
DropoutAdd Adapters::dropout(const Rows& rows) const {
  const Rows own = multiplied_.shard(context_.place, rows);
  const Parameter& a = *modules_[0].a;
  return {.dropout = context_.training ? dropout_ : Dropout{},
          .offset = {own.samples.begin, own.tokens, rows.tokens.end, a.rows.begin, a.spec.rows.size()}};
}

Tensor Adapters::dropped(const Rows& rows, const Tensor& x) const {
  DropoutAdd op = dropout(rows);
  if (!op.dropout.active()) return x;
  op.to = context_.scratch().take(x.rows, x.cols, x.dtype);
  context_.run(op.reading(x));
  return op.to;
}

Tensor Adapters::low_rank(const Tensor& x) const {
  const Tensor low = context_.scratch().take(x.rows, a_.cols, context_.compute);
  context_.run(MatMul{.a = x, .b = a_, .out = low});
  return low;
}

void Adapters::add_to_y(const Rows& rows, const Tensor& x, const Tensor& y, const Epilogue& epilogue) const {
  const Arena::Scope scope(context_.scratch());
  context_.run(MatMul{.a = low_rank(dropped(rows, x)), .b = b_, .out = y, .accumulate = true, .epilogue = epilogue});
}

Tensor Adapters::low_rank_gradient(const Tensor& dy) const {
  const Tensor d_low = context_.scratch().take(dy.rows, b_.rows, context_.compute);
  context_.run(MatMul{.a = dy, .b = b_, .out = d_low, .transpose_b = true});
  return d_low;
}

void Adapters::add_to_dx(const Rows& rows, const Tensor& d_low, const Tensor& dx, const Epilogue& epilogue) const {
  DropoutAdd add = dropout(rows);
  if (!add.dropout.active())
    return context_.run(
        MatMul{.a = d_low, .b = a_, .out = dx, .transpose_b = true, .accumulate = true, .epilogue = epilogue});
  const Arena::Scope scope(context_.scratch());
  add.to = add.plus = dx;
  context_.run(MatMul{.a = d_low,
                      .b = a_,
                      .out = context_.scratch().take(dx.rows, dx.cols, context_.compute),
                      .transpose_b = true,
                      .epilogue = add});
  run_epilogue(epilogue, dx, [this](const Op& op) { context_.run(op); });
}

// X A is computed again, so that the tape holds nothing for an adapter.
void Adapters::backward_weights(const Rows& rows, const Tensor& x, const Tensor& dy, const Tensor& d_low) const {
  const Arena::Scope scope(context_.scratch());
  const Tensor input = dropped(rows, x);
  context_.run(MatMul{.a = input, .b = d_low, .out = d_a_, .transpose_a = true, .accumulate = true});
  context_.run(MatMul{.a = low_rank(input), .b = dy, .out = d_b_, .transpose_a = true, .accumulate = true});
}

}  // namespace vit
