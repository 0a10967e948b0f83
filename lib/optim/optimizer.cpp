#include "lib/optim/optimizer.hpp"

namespace vit {

std::vector<std::string> Optimizer::slot_names(const OptimizerConfig& options, const TrainConfig& train) {
  std::vector<std::string> names{"weight"};
  if (options.name == OptimizerKind::adamw) {
    names.insert(names.end(), {"mean", "square"});
  } else if (options.momentum > 0) {
    names.emplace_back("velocity");
  }
  if (train.weight_average) names.emplace_back("average");
  return names;
}

Optimizer::Optimizer(Context& context, const OptimizerConfig& options, const TrainConfig& train)
    : context_(context), storage_(context.backend) {
  for (const std::string& name : slot_names(options, train)) slots_.push_back({name, {}});
  std::vector<std::vector<Tensor>> states;  // by bucket and slot
  for (const Bucket& bucket : context.parameters.buckets()) {
    std::vector<Tensor>& state = states.emplace_back(1, bucket.value);
    while (state.size() < slots_.size()) state.push_back(storage_.take(1, bucket.value.cols, DType::f32));
    const Update update{.weight = bucket.value,
                        .grad = bucket.grad,
                        .rounded = bucket.rounded,
                        .weight_decay = bucket.decays ? static_cast<float>(options.weight_decay) : 0.0F,
                        .max_norm = static_cast<float>(train.grad_clip.value_or(0)),
                        .state = context.state.row<StepState>(0),
                        .totals = context.totals.row<Totals>(0),
                        .ema = train.weight_average ? emas_.emplace_back(state.back()) : Tensor{},
                        .ema_decay = static_cast<float>(train.weight_average.value_or(0))};
    if (options.name == OptimizerKind::adamw) {
      updates_.emplace_back(
          AdamW{update, state[1], state[2], options.betas[0], options.betas[1], static_cast<float>(options.eps)});
    } else {
      updates_.emplace_back(
          Sgd{update, options.momentum > 0 ? state[1] : Tensor{}, static_cast<float>(options.momentum)});
    }
  }
  for (const Parameter& parameter : context.parameters.all()) {
    const std::vector<Tensor>& state = states[parameter.bucket];
    for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
      Tensor& shard = slots_[slot].shards.emplace_back(parameter.value);
      shard.data = state[slot].data + (parameter.value.data - state[0].data);
    }
  }
}

void Optimizer::measure_gradients() {
  for (const Bucket& bucket : context_.parameters.buckets()) {
    if (bucket.first_replica) context_.run(SumSquares{bucket.grad, context_.totals.row<Totals>(0)});
  }
}

void Optimizer::step() {
  for (const Op& update : updates_) context_.run(update);
  context_.parameters.refresh_compute_weights();
}

// The weights wait in the gradients' memory, which holds only zeros between steps.
void Optimizer::with_ema(const std::function<void()>& work) {
  if (emas_.empty()) return work();
  const std::vector<Bucket>& buckets = context_.parameters.buckets();
  for (std::size_t i = 0; i < buckets.size(); ++i) {
    context_.run(Copy{.from = buckets[i].value, .to = buckets[i].grad});
    set_weights(buckets[i], emas_[i]);
  }
  context_.parameters.refresh_compute_weights();
  work();
  for (const Bucket& bucket : buckets) {
    set_weights(bucket, bucket.grad);
    context_.run(Zero{bucket.grad});
  }
  context_.parameters.refresh_compute_weights();
}

void Optimizer::set_weights(const Bucket& bucket, const Tensor& values) {
  context_.run(Copy{.from = values, .to = bucket.value});
  if (bucket.rounded.given()) context_.run(Copy{.from = values, .to = bucket.rounded});
}

}  // namespace vit
