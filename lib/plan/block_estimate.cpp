#include "lib/plan/block_estimate.hpp"

#include <any>
#include <limits>
#include <utility>

#include "lib/nn/stream.hpp"
#include "lib/parallel/slices.hpp"

namespace vit {
namespace {

std::unique_ptr<Layer> make_block(Context& context, const LayerSpec& block) {
  context.parameters.begin_layer(block.block, block.training);
  context.adapters = block.adapters;
  return block.make(context);
}

}  // namespace

BlockEstimator::BlockEstimator(const Config& config, ModelOutline& model, const Mesh& mesh, const Machine& machine)
    : config_(config),
      model_(model),
      mesh_(mesh),
      placement_(placement_on(machine, mesh.ranks())),
      simulator_(machine, config.precision),
      context_(config.parallel, config.precision, Place(mesh, 0), simulator_, simulator_.connector(Place(mesh, 0)),
               kPlenty),
      block_(make_block(context_, model.typical_block())) {
  Parameters& parameters = context_.parameters;
  const auto constant_bytes = static_cast<double>(context_.storage.bytes());
  context_.allocate();
  optimizer_.emplace(context_, config.optimizer, config.train);
  for (const Parameter& parameter : parameters.all()) {
    if (parameter.spec.kind != ParameterSpec::Kind::matrix) continue;
    if (config.parallel.keep_gathered.weights && context_.gatherer.active())
      kept_bytes_ +=
          static_cast<double>(parameter.split(Level::tensor).rows * parameter.cols.size() * size_of(context_.compute));
  }
  const double for_matrices = static_cast<double>(context_.storage.bytes()) - constant_bytes - kept_bytes_;
  buffer_bytes_ = constant_bytes + for_matrices * model.largest_matrix();

  parameters.expect_gradients(1);
  update_ = timed([&] {
    for (const Parameter& parameter : parameters.all()) {
      if (parameter.spec.kind == ParameterSpec::Kind::matrix && !parameter.spec.training.frozen)
        parameters.note_gradient(parameter);
    }
  });
  gradient_reduction_ = timed([&] { simulator_.drain(); });
  update_ += timed([&] {
    parameters.reduce_gradients();
    optimizer_->measure_gradients();
    optimizer_->step();
  });
  parameters.expect_gradients(std::numeric_limits<int>::max());  // so that the dry runs start no reduction
}

double BlockEstimator::timed(const std::function<void()>& work) {
  const double start = simulator_.now();
  work();
  return simulator_.now() - start;
}

BlockEstimator::BlockCosts BlockEstimator::dry_run(int microbatches) {
  const Range samples = context_.place.shard({0, config_.train.batch_size}, data_axes()).share(microbatches, 0);
  const StreamShard shard(context_.place, model_.stream());
  const Tensor stream =
      Arena(simulator_, kPlenty).take(shard.rows(samples).size(), shard.features().size(), DType::f32);
  const SlicePlan slices(config_.parallel, mesh_, samples.size(), model_.stream().tokens, placement_);
  context_.scratches.clear();
  for (int i = 0; i < slices.count(); ++i) context_.scratches.emplace_back(simulator_, kPlenty);
  Arena tape(simulator_, kPlenty);
  const Inputs inputs;
  std::vector<std::any> saved(slices.count());
  BlockCosts costs{.microbatches = microbatches, .stream_bytes = static_cast<double>(stream.bytes())};

  const auto on_slices = [&](Stash* stash, const std::function<void(const Pass&, const Tensor&, std::any&)>& work) {
    context_.slices.run(slices.count(), [&](int slice) {
      const Pass pass{inputs, slices.samples(samples, slice), true, tape, stash};
      work(pass, shard.slice(stream, samples, pass.samples), saved[slice]);
    });
  };
  const auto forward = [&](const Pass& pass, const Tensor& rows, std::any& own) { block_->forward(pass, rows, own); };
  const auto backward = [&](const Pass& pass, const Tensor& rows, std::any& own) { block_->backward(pass, own, rows); };
  const auto recompute = [&](const Pass& pass, const Tensor& rows, std::any& own) {
    block_->recompute(pass, rows, own);
  };

  // Runs forward and backward, and returns the seconds of backward.
  const auto walk = [&](Stash* stash) {
    context_.gatherer.begin_walk(true);
    tape.clear();
    costs.forward = timed([&] { on_slices(nullptr, forward); });
    const double computing = simulator_.spent().computing();
    const double seconds = timed([&] {
      on_slices(stash, backward);
      if (stash != nullptr) stash->finish();
    });
    costs.hiding = simulator_.spent().computing() - computing;
    return seconds;
  };
  // The gatherer fetches weights ahead only once it has seen their order.
  if (last_.microbatches == 0 && context_.gatherer.active()) walk(nullptr);
  if (mesh_.size(Axis::pp) > 1) {
    Stash stash(context_, kPlenty);
    costs.split_backward = walk(&stash);
    costs.stash_bytes = static_cast<double>(stash.peak());
    // The first stage sends to the last, because no two stages are further apart.
    const std::array messages{Message{Message::Direction::send, mesh_.size(Axis::pp) - 1, stream}};
    costs.exchange = timed([&] { context_.groups.over({Axis::pp}).start(messages).wait(); });
  }
  costs.backward = walk(nullptr);
  if (mesh_.size(Axis::pp) == 1) costs.split_backward = costs.backward;
  costs.tape_bytes = static_cast<double>(tape.peak());
  if (config_.parallel.keep_gathered.weights) {  // later microbatches find the weights gathered
    const double first = std::exchange(costs.forward, timed([&] { on_slices(nullptr, forward); }));
    costs.gathering = std::max(0.0, first - costs.forward);
  } else {
    context_.gatherer.begin_walk(false);
  }
  costs.recompute = timed([&] { on_slices(nullptr, recompute); });
  costs.scratch_bytes = static_cast<double>(context_.scratch().peak() * slices.count());
  return costs;
}

Estimate BlockEstimator::estimate(const Tuning& tuning) {
  if (last_.microbatches != tuning.microbatches) last_ = dry_run(tuning.microbatches);
  const PipelineLoad& load = model_.load(mesh_.size(Axis::pp), tuning.chunks);
  return {step_seconds(tuning, load), peak_bytes(tuning, load)};
}

// The schedules' idle times are those of docs/layouts.md, for p stages of v chunks each and m microbatches.
double BlockEstimator::step_seconds(const Tuning& tuning, const PipelineLoad& load) const {
  const bool split = tuning.schedule == PipelineKind::zero_bubble;
  const double p = mesh_.size(Axis::pp);
  const double v = tuning.chunks;
  const double m = tuning.microbatches;

  const double chunk = load.chunk_cost * (last_.forward + (split ? last_.split_backward : last_.backward)) +
                       (tuning.recompute ? load.chunk_blocks * last_.recompute : 0) + 2 * last_.exchange;
  const double put_off = split ? load.chunk_cost * last_.split_backward / 2 : 0;  // the weight gradients
  const double steady = m * v * chunk + (p - 1) * (chunk - 2 * put_off);
  // With few microbatches, the way of one microbatch through all chunks takes longer than that.
  const double one_way = p * v * (chunk - put_off) + put_off + (m - 1) * chunk;
  // A stage's last gradient waits behind the reductions that its backward has started, and so do all earlier stages.
  const double late_blocks = load.stage_size + (split ? 0 : (p - 1) * load.chunk_blocks);
  return std::max(steady, one_way) + load.stage_size * (update_ + last_.gathering) +
         late_blocks * std::max(0.0, gradient_reduction_ - last_.hiding);
}

double BlockEstimator::peak_bytes(const Tuning& tuning, const PipelineLoad& load) const {
  const double p = mesh_.size(Axis::pp);
  const double v = tuning.chunks;
  const double m = tuning.microbatches;

  // The first stage holds the activations of this many chunks at once, as docs/layouts.md says.
  const double warm_up = v > 1 ? 2 * (p - 1) + (v - 1) * p + 1 : p;
  const double held = tuning.schedule == PipelineKind::gpipe ? m : std::min(warm_up, m * v);
  const double tape = load.chunk_blocks * (tuning.recompute ? last_.stream_bytes : last_.tape_bytes);
  // Under zero_bubble, the last stage holds as many stashes as the first holds tapes.
  const double stash = tuning.schedule == PipelineKind::zero_bubble ? load.chunk_blocks * last_.stash_bytes : 0;
  const double activations =
      std::max(held * tape + stash, tape + held * stash) + (tuning.recompute ? last_.tape_bytes : 0);

  const Parameters& parameters = context_.parameters;
  const auto state = static_cast<double>(parameters.value_bytes() + parameters.grad_bytes() + optimizer_->bytes());
  const double streams = p > 1 ? 3 : 1;  // a stage receives one and sends one while it works on a third
  return load.stage_size * (state + kept_bytes_) + activations + last_.scratch_bytes + buffer_bytes_ +
         streams * last_.stream_bytes;
}

}  // namespace vit
