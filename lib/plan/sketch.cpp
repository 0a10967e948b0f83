#include "lib/plan/sketch.hpp"

#include <cmath>
#include <utility>

#include "lib/parallel/slices.hpp"

namespace vit {

Sketch::Sketch(const Config& config, const Mesh& mesh, const Machine& machine)
    : config_(config),
      mesh_(mesh),
      placement_(placement_on(machine, mesh.ranks())),
      clock_(machine, config.precision),
      context_(config, Place(mesh, 0), clock_, clock_.connector(Place(mesh, 0)), kPlenty),
      block_(context_, config, 0) {
  Parameters& parameters = context_.parameters;
  context_.allocate();
  optimizer_.emplace(context_, config);
  for (const Parameter& parameter : parameters.all()) {
    if (parameter.spec.kind != ParameterSpec::Kind::matrix) continue;
    if (config.parallel.keep_gathered.weights && context_.gatherer.active())
      kept_bytes_ +=
          static_cast<double>(parameter.split(Level::tensor).rows * parameter.cols.size() * size_of(context_.compute));
  }

  parameters.expect_gradients(1);
  update_ = timed([&] {
    for (const Parameter& parameter : parameters.all()) {
      if (parameter.spec.kind == ParameterSpec::Kind::matrix) parameters.note_gradient(parameter);
    }
  });
  gradient_sums_ = timed([&] { clock_.drain(); });
  update_ += timed([&] {
    parameters.sum_gradients();
    optimizer_->measure_gradients();
    optimizer_->step();
  });
  parameters.expect_gradients(std::numeric_limits<int>::max());  // so that no sum sets off again
}

double Sketch::timed(const std::function<void()>& work) {
  const double start = clock_.now();
  work();
  return clock_.now() - start;
}

Sketch::Rehearsal Sketch::rehearse(int microbatches) {
  const Range samples = context_.place.shard({0, config_.train.batch_size}, data_axes()).share(microbatches, 0);
  const StreamShard shard(context_.place, config_.model);
  const Tensor stream = Arena(clock_, kPlenty).take(shard.rows(samples).size(), shard.features().size(), DType::f32);
  const SlicePlan slices(config_, mesh_, microbatches, placement_);
  context_.scratches.clear();
  for (int i = 0; i < slices.count(); ++i) context_.scratches.emplace_back(clock_, kPlenty);
  Arena tape(clock_, kPlenty);
  const Inputs inputs;
  std::vector<Block::Saved> saved(slices.count());
  Rehearsal costs{.microbatches = microbatches, .stream_bytes = static_cast<double>(stream.bytes())};

  const auto on_slices = [&](Stash* stash, const std::function<void(const Pass&, const Tensor&, Block::Saved&)>& work) {
    context_.slices.run(slices.count(), [&](int slice) {
      const Pass pass{inputs, slices.samples(samples, slice), true, tape, stash};
      work(pass, shard.slice(stream, samples, pass.samples), saved[slice]);
    });
  };
  const auto forward = [&](const Pass& pass, const Tensor& rows, Block::Saved& own) {
    own = block_.forward(pass, rows);
  };
  const auto backward = [&](const Pass& pass, const Tensor& rows, Block::Saved& own) {
    block_.backward(pass, own, rows);
  };
  const auto recompute = [&](const Pass& pass, const Tensor& rows, Block::Saved&) { block_.recompute(pass, rows); };

  // A step is one long walk for the gatherer, so there is always a next weight for it to fetch.
  const auto walk = [&](Stash* stash) {
    context_.gatherer.begin_walk(true);
    tape.clear();
    costs.forward = timed([&] { on_slices(nullptr, forward); });
    const double computing = clock_.spent().computing();
    const double seconds = timed([&] {
      on_slices(stash, backward);
      if (stash != nullptr) stash->finish();
    });
    costs.hiding = clock_.spent().computing() - computing;
    return seconds;
  };
  if (last_.microbatches == 0 && context_.gatherer.active()) walk(nullptr);  // teaches it the order
  if (mesh_.size(Axis::pp) > 1) {
    Stash stash(context_, kPlenty);
    costs.split_backward = walk(&stash);
    costs.stash_bytes = static_cast<double>(stash.peak());
    // The first and the last stage stand for the two that are furthest apart.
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

// The idle time and the microbatches held are those of docs/layouts.md.
Estimate Sketch::estimate(const Tuning& tuning) {
  if (last_.microbatches != tuning.microbatches) last_ = rehearse(tuning.microbatches);
  const bool split = tuning.schedule == PipelineKind::zero_bubble;
  const double p = mesh_.size(Axis::pp);
  const double v = tuning.chunks;
  const double m = tuning.microbatches;
  const auto all_layers = static_cast<double>(config_.model.num_hidden_layers);
  const double chunk_layers = std::ceil(all_layers / (p * v));
  const double layers = std::ceil(all_layers / p);

  const double backward = (split ? last_.split_backward : last_.backward) + (tuning.recompute ? last_.recompute : 0);
  const double chunk = chunk_layers * (last_.forward + backward) + 2 * last_.exchange;
  const double put_off = split ? chunk_layers * last_.split_backward / 2 : 0;
  const double steady = m * v * chunk + (p - 1) * (chunk - 2 * put_off);
  const double one_way = p * v * (chunk - put_off) + put_off + (m - 1) * chunk;
  // A stage's last gradient waits behind the sums that its backward has started, and so do all the stages before it.
  const double late_layers = layers + (split ? 0 : (p - 1) * chunk_layers);
  const double seconds = std::max(steady, one_way) + layers * (update_ + last_.gathering) +
                         late_layers * std::max(0.0, gradient_sums_ - last_.hiding);

  double held = v > 1 ? 2 * (p - 1) + (v - 1) * p + 1 : p;
  held = tuning.schedule == PipelineKind::gpipe ? m : std::min(held, m * v);
  const double tape = chunk_layers * (tuning.recompute ? last_.stream_bytes : last_.tape_bytes);
  const double stash = split ? chunk_layers * last_.stash_bytes : 0;
  const Parameters& parameters = context_.parameters;
  const auto state = static_cast<double>(parameters.value_bytes() + parameters.grad_bytes() + optimizer_->bytes());
  const auto buffers = static_cast<double>(context_.storage.bytes());
  return {seconds, layers * (state + kept_bytes_) + std::max(held * tape + stash, tape + held * stash) +
                       (tuning.recompute ? last_.tape_bytes : 0) + last_.scratch_bytes + buffers - kept_bytes_ +
                       (p > 1 ? 3 : 1) * last_.stream_bytes};
}

}  // namespace vit
