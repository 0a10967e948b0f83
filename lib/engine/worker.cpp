#include "lib/engine/worker.hpp"

#include <cmath>
#include <utility>

#include "lib/base/error.hpp"
#include "lib/pipeline/stage.hpp"

namespace vit {
namespace {

std::vector<Arena> make_replay(const Job& job, Backend& backend, Index bytes) {
  std::vector<Arena> arenas;
  const bool replays = job.config.parallel.recompute || job.config.model.freeze_layers || job.config.lora.r ||
                       job.phase == Phase::evaluation;
  for (int i = 0; replays && i < job.slices.count(); ++i) arenas.emplace_back(backend, bytes);
  return arenas;
}

Index highest_peak(const std::vector<Arena>& arenas) {
  Index peak = 0;
  for (const Arena& arena : arenas) peak = std::max(peak, arena.peak());
  return peak;
}

}  // namespace

Index Footprint::all_sent() const {
  Index sum = 0;
  for (const auto& [axes, bytes] : sent) sum += bytes;
  return sum;
}

Footprint dry_run(const Job& job, int rank) {
  DryBackend backend;
  try {
    Worker worker(job, rank, backend, {}, {kPlenty, kPlenty, kPlenty, kPlenty});
    const Batch batch{.size = job.config.train.batch_size};
    if (job.phase == Phase::training) {
      worker.step(batch, 1, 0);
    } else {
      worker.evaluate(batch);
    }
    return worker.footprint();
  } catch (const std::length_error&) {
    throw InputError("a step of this model, at this train.batch_size, needs more memory than any machine has");
  }
}

Worker::Worker(const Job& job, int rank, Backend& backend, Connect connect, const ArenaSizes& sizes)
    : job_(job),
      context_(job.config.parallel, job.config.precision, Place(job.mesh, rank), backend, std::move(connect),
               sizes.scratch, job.slices.count()),
      pipeline_(context_.groups.over({Axis::pp})),
      everyone_(context_.groups.over(all_axes())),
      stream_(context_.place, job.model->stream(job.config)),
      replay_(make_replay(job, backend, sizes.replay)),
      batch_shape_(job.task().batch_shape(job.config)),
      loss_scale_(context_.compute),
      data_sets_(backend) {
  context_.on_gpu = job.on_gpus;
  context_.logit_rows = job.logit_rows;
  for (const std::vector<LayerSpec>& layers : job.chunks_of(pipeline_.index()))
    chunks_.emplace_back(context_, layers, replay_);
  context_.allocate();
  if (job.phase == Phase::training) optimizer_.emplace(context_, job.config.optimizer, job.config.train);

  // A smaller batch, or a later microbatch, never gives a rank a larger shard.
  const BatchNeeds most = needs(job.config.train.batch_size);
  Index inputs = 0;
  for (const Range& range : most.inputs) inputs += range.size();
  const Index rows = batch_shape_.targets(most.tokens.size());  // of each sample
  inputs_.targets = context_.storage.take(most.samples.size(), rows * Index{sizeof(Target)}, DType::u8);
  inputs_.records = context_.storage.take(most.samples.size(), rows * batch_shape_.record_size, DType::i32);
  input_bytes_ = context_.storage.take(inputs, batch_shape_.input_bytes, DType::u8);
  if (batch_shape_.has_positions)
    inputs_.positions = context_.storage.take(most.samples.size(), stream_.all_tokens().size(), DType::i32);
  if (job.config.train.sample_prompts > 0)
    inputs_.predictions = context_.storage.take(most.samples.size(), rows, DType::f32);
  const Range classes = context_.place.shard({0, batch_shape_.logits}, logits_layout(context_.place).features);
  const bool has_head = pipeline_.index() + 1 == pipeline_.size();
  inputs_.logits = context_.storage.take(most.samples.size(), has_head ? classes.size() : 0, DType::f32);
  if (job.config.embeddings)
    inputs_.embeddings =
        context_.storage.take(most.samples.size(), has_head ? stream_.features().size() : 0, DType::f32);

  const StageSchedule& stage = (job.phase == Phase::training ? job.training : job.evaluation)[pipeline_.index()];
  const Index stream_rows = stream_.rows(microbatch(most.samples, 0)).size();
  for (int i = 0; i < stage.tapes; ++i)
    tapes_.push_back({Arena(backend, sizes.tape), std::vector<ModelChunk::Saved>(job.slices.count())});
  for (int i = 0; i < stage.stashes; ++i) stashes_.emplace_back(context_, sizes.stash);
  for (int i = 0; i < std::max(stage.mailboxes, job.evaluation[pipeline_.index()].mailboxes); ++i) {
    mailboxes_.push_back(context_.storage.take(stream_rows, stream_.features().size(), DType::f32));
  }
}

Footprint Worker::footprint() const {
  ArenaSizes sizes{.scratch = highest_peak(context_.scratches), .replay = highest_peak(replay_)};
  for (const Tape& tape : tapes_) sizes.tape = std::max(sizes.tape, tape.arena.peak());
  for (const Stash& stash : stashes_) sizes.stash = std::max(sizes.stash, stash.peak());
  return {.parameters = context_.parameters.value_bytes(),
          .gradients = context_.parameters.grad_bytes(),
          .optimizer = optimizer_ ? optimizer_->bytes() : 0,
          .activations =
              sizes.tape * std::ssize(tapes_) + sizes.stash * std::ssize(stashes_) + sizes.replay * std::ssize(replay_),
          .buffers = context_.storage.bytes() + sizes.scratch * job_.slices.count(),
          .arenas = sizes,
          .sent = sent_};
}

// The batch is split over the data axes, then into microbatches and their slices, and then over the tensor axes.
BatchNeeds Worker::needs(Index batch_size) const {
  BatchNeeds needs{
      context_.place.shard({0, batch_size}, data_axes()), {}, context_.place.shard(stream_.all_tokens(), {Axis::sep})};
  for (int i = 0; i < job_.pipeline.microbatches; ++i) {
    for (int slice = 0; slice < job_.slices.count(); ++slice)
      needs.inputs.push_back(chunks_.front().inputs_of(job_.slices.samples(microbatch(needs.samples, i), slice)));
  }
  return needs;
}

Loader Worker::loader(std::unique_ptr<BatchSource> source, Phase phase, Loader::Together together) {
  try {
    if (input_bytes_.size() > 0) source->keep_inputs_on(context_.backend, data_sets_);
  } catch (const InputError& error) {
    throw std::runtime_error(error.what());  // other ranks do not know of this
  }
  return {std::move(source), phase, [this](Index batch_size) { return needs(batch_size); }, std::move(together)};
}

Totals Worker::step(const Batch& batch, Index number, double lr, const std::function<void()>& inspect,
                    const Loader* source) {
  const float scale = loss_scale_.value();
  const Index targets = batch.target_count.value_or(batch.size * batch_shape_.targets(stream_.all_tokens().size()));
  const StepState state{static_cast<std::uint32_t>(number), static_cast<float>(lr), scale / static_cast<float>(targets),
                        scale,
                        1 / static_cast<float>(batch.token_count.value_or(batch.size * stream_.all_tokens().size()))};
  context_.run(Upload{&state, context_.state});
  load(batch);
  const auto work = [&] {
    context_.run(Zero{context_.totals});
    context_.parameters.expect_gradients(job_.pipeline.microbatches);
    execute(job_.training, true);
    context_.scatterer.finish();
    context_.parameters.reduce_gradients();
    if (inspect) inspect();
    optimizer().measure_gradients();
    everyone_.run(all_reduce(context_.totals));
    optimizer().step();
  };
  const auto run_step = [&] {
    if (!inspect) return run_as_graph(batch, true, work);
    sent_ = counting(work);
  };
  std::exchange(autotunes_, false) ? context_.backend.autotune(run_step) : run_step();
  if (source != nullptr) prefetch(*source);

  // An overflow anywhere reaches every rank through the norm, and the optimizer has then changed nothing.
  Totals totals = read_totals();
  if (std::isfinite(totals.loss) && !std::isfinite(totals.grad_squares) && loss_scale_.lower())
    return step(batch, number, lr, inspect, source);
  loss_scale_.note_success();
  totals.grad_squares /= double{scale} * scale;
  return totals;
}

Totals Worker::evaluate(Loader& loader, const std::function<bool(const Batch&, const std::vector<float>&)>& inspect) {
  context_.run(Zero{context_.totals});
  for (Index number = 0; number < loader.batches_per_epoch(); ++number) {
    const Batch& batch = loader.get(number);
    evaluate(batch);
    prefetch(loader);
    if (!inspect) continue;
    read_totals();  // so that a rank with no logits has finished its traffic too, before the caller waits for others
    if (!inspect(batch, download_rows(inputs_.logits))) break;
  }
  everyone_.run(all_reduce(context_.totals));
  return read_totals();
}

void Worker::evaluate(const Batch& batch) {
  load(batch);
  context_.run(Zero{inputs_.logits});
  if (inputs_.embeddings.given()) context_.run(Zero{inputs_.embeddings});
  run_as_graph(batch, false, [this] { execute(job_.evaluation, false); });
}

std::vector<float> Worker::predict(const Batch& batch) {
  context_.run(Zero{inputs_.predictions});
  evaluate(batch);
  read_totals();  // so that a rank without samples has finished its traffic too
  return download_rows(inputs_.predictions);
}

std::vector<float> Worker::download_rows(const Tensor& results) const {
  return context_.parameters.download(results.row_range({0, inputs_.samples.size()}));
}

Totals Worker::read_totals() {
  Totals totals;
  context_.run(Download{context_.totals, &totals});
  return totals;
}

Tensor Worker::mailbox(int number, int microbatch_number) const {
  const Rows rows = stream_.rows(microbatch(inputs_.samples, microbatch_number));
  return mailboxes_[number].row_range({0, rows.size()});
}

void Worker::load(const Batch& batch) {
  if (!batch.targets.empty()) context_.constants.fill();  // a dry run has no samples, and so skips that work
  inputs_.samples = context_.place.shard({0, batch.size}, data_axes());
  largest_replica_ = Place(job_.mesh, 0).shard({0, batch.size}, data_axes());
  inputs_.bytes = batch.resident.given() ? batch.resident : input_bytes_;
  context_.run(Upload{batch.targets.data(), inputs_.targets.reshaped(std::ssize(batch.targets), sizeof(Target))});
  context_.run(Upload{batch.records.data(), inputs_.records.reshaped(1, std::ssize(batch.records))});
  if (!batch.positions.empty())
    context_.run(Upload{batch.positions.data(), inputs_.positions.reshaped(1, std::ssize(batch.positions))});
  const Tensor bytes = input_bytes_.reshaped(1, std::ssize(batch.inputs));
  if (std::exchange(prefetched_, {}) == std::pair{batch.inputs.data(), batch.number} && bytes.size() > 0)
    return context_.backend.take_prefetched(bytes);
  context_.run(Upload{batch.inputs.data(), bytes});
}

void Worker::prefetch(const Loader& loader) {
  const Batch* next = context_.backend.prefetches() ? loader.peek() : nullptr;
  if (next == nullptr || next->inputs.empty()) return;
  context_.backend.prefetch(next->inputs.data(), std::ssize(next->inputs));
  prefetched_ = {next->inputs.data(), next->number};
}

std::map<Axes, Index> Worker::counting(const std::function<void()>& work) {
  context_.groups.reset_counts();
  work();
  std::map<Axes, Index> sent;
  for (const auto& [axes, group] : context_.groups.all()) {
    if (group.size() > 1) sent[axes] = group.bytes_sent();
  }
  return sent;
}

// The operations depend on nothing else: what changes from step to step is in the backend's memory.
void Worker::run_as_graph(const Batch& batch, bool training, const std::function<void()>& work) {
  Graph& graph = graphs_[{batch.size, batch.resident.data, training}];
  if (!graph.run) graph.run = context_.backend.captured_graph();
  graph.run([&] { graph.sent = counting(work); });
  sent_ = graph.sent;
}

void Worker::execute(const Schedule& schedule, bool training) {
  context_.training = training;
  context_.gatherer.begin_walk(training);
  run_stage(
      schedule[pipeline_.index()], pipeline_,
      [this](const Transfer& transfer) { return mailbox(transfer.mailbox, transfer.microbatch); },
      [&](const StageTask& task) { run(task, training); });
}

void Worker::run(const StageTask& task, bool training) {
  using enum StageTask::Kind;
  if (task.kind == backward_weight) return stashes_[task.stash].finish();
  Tape& tape = tapes_[task.tape];
  if (task.kind == forward) tape.arena.clear();
  const Range samples = microbatch(inputs_.samples, task.microbatch);
  const ModelChunk& chunk = chunks_[task.chunk];
  context_.slices.run(job_.slices.count(), [&](int slice) {
    const Pass pass{.inputs = inputs_,
                    .samples = job_.slices.samples(samples, slice),
                    .training = training,
                    .tape = tape.arena,
                    .stash = task.kind == backward_input ? &stashes_[task.stash] : nullptr,
                    .most_samples = job_.slices.samples(microbatch(largest_replica_, task.microbatch), slice).size()};
    const Tensor stream = stream_.slice(mailbox(task.mailbox, task.microbatch), samples, pass.samples);
    task.kind == forward ? chunk.forward(pass, stream, tape.saved[slice])
                         : chunk.backward(pass, stream, tape.saved[slice]);
  });
}

}  // namespace vit
