#include "lib/optim/optimizer.hpp"

namespace vit {

std::vector<std::string> Optimizer::slot_names(const OptimizerConfig& options, const TrainConfig& train,
                                               const Training& training) {
  if (training.frozen) return {};
  std::vector<std::string> names{"weight"};
  if (training.is_statistic) return names;
  if (options.name != OptimizerKind::sgd) names.emplace_back("mean");
  if (options.name != OptimizerKind::sgd && !training.muon) names.emplace_back("square");
  if (options.name == OptimizerKind::sgd && options.momentum > 0) names.emplace_back("velocity");
  if (train.weight_average) names.emplace_back("average");
  return names;
}

Optimizer::Optimizer(Context& context, const OptimizerConfig& options, const TrainConfig& train)
    : context_(context), storage_(context.backend), orthogonaliser_(context) {
  std::vector<State> states;
  for (const Bucket& bucket : context.parameters.buckets()) {
    State& state = states.emplace_back();
    for (const std::string& name : slot_names(options, train, bucket.training))
      state[name] = name == "weight" ? bucket.value : storage_.take(1, bucket.value.cols, DType::f32);
    if (!bucket.training.frozen) add_update(bucket, state, options, train);
  }
  for (const std::string& name : slot_names(options, train)) {
    Slot& slot = slots_.emplace_back(Slot{name, {}});
    for (const Parameter& parameter : context.parameters.all()) {
      State& state = states[parameter.bucket];
      Tensor& shard = slot.shards.emplace_back(state[name].given() ? parameter.value : Tensor{});
      if (shard.given()) shard.data = state[name].data + (parameter.value.data - state["weight"].data);
    }
  }
}

void Optimizer::add_update(const Bucket& bucket, State& state, const OptimizerConfig& options,
                           const TrainConfig& train) {
  Update update{.weight = bucket.value,
                .grad = bucket.grad,
                .rounded = bucket.rounded,
                .weight_decay = bucket.decays ? static_cast<float>(options.weight_decay) : 0.0F,
                .max_norm = static_cast<float>(train.grad_clip.value_or(0)),
                .state = context_.state.row<StepState>(0),
                .totals = context_.totals.row<Totals>(0),
                .ema = state["average"],
                .ema_decay = static_cast<float>(train.weight_average.value_or(0)),
                .lr_factor = static_cast<float>(bucket.training.lr_factor)};
  if (update.ema.given()) emas_.emplace_back(&bucket, update.ema);
  const auto momentum = static_cast<float>(options.momentum);
  if (bucket.training.is_statistic) {
    update.is_gradient = false;
    updates_.emplace_back(Sgd{.update = update, .replaces = true});
  } else if (bucket.training.muon) {
    momenta_.emplace_back(Nesterov{update, state["mean"], momentum});
    update.is_gradient = false;
    updates_.emplace_back(Sgd{update, {}, 0});  // without momentum, its weight decay is the decoupled kind
  } else if (options.name == OptimizerKind::sgd) {
    updates_.emplace_back(Sgd{update, state["velocity"], momentum});
  } else {
    updates_.emplace_back(AdamW{update, state["mean"], state["square"], options.betas[0], options.betas[1],
                                static_cast<float>(options.eps)});
  }
}

void Optimizer::measure_gradients() {
  for (const Bucket& bucket : context_.parameters.buckets()) {
    if (bucket.first_replica && !bucket.training.frozen && !bucket.training.is_statistic)
      context_.run(SumSquares{bucket.grad, context_.totals.row<Totals>(0)});
  }
}

void Optimizer::step() {
  for (const Op& momentum : momenta_) context_.run(momentum);
  orthogonaliser_.run();
  for (const Op& update : updates_) context_.run(update);
  context_.parameters.refresh_compute_weights(Parameters::Which::trained);
}

// The weights wait in the gradients' memory, which holds only zeros between steps.
void Optimizer::with_ema(const std::function<void()>& work) {
  if (emas_.empty()) return work();
  for (const auto& [bucket, ema] : emas_) {
    context_.run(Copy{.from = bucket->value, .to = bucket->grad});
    set_weights(*bucket, ema);
  }
  context_.parameters.refresh_compute_weights(Parameters::Which::trained);
  work();
  for (const auto& [bucket, ema] : emas_) {
    set_weights(*bucket, bucket->grad);
    context_.run(Zero{bucket->grad});
  }
  context_.parameters.refresh_compute_weights(Parameters::Which::trained);
}

void Optimizer::set_weights(const Bucket& bucket, const Tensor& values) {
  context_.run(Copy{.from = values, .to = bucket.value});
  if (bucket.rounded.given()) context_.run(Copy{.from = values, .to = bucket.rounded});
}

}  // namespace vit
