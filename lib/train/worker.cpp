#include "lib/train/worker.hpp"

#include <cmath>
#include <utility>

#include "kernels/cuda/backend.hpp"
#include "lib/io/error.hpp"
#include "lib/pipeline/stage.hpp"

namespace vit {
namespace {

// The layers have declared their parameters by the time that the optimizer is made.
Context& with_parameters(Context& context) {
  context.allocate();
  return context;
}

std::vector<Arena> make_replay(const Job& job, Backend& backend, Index bytes) {
  std::vector<Arena> arenas;
  for (int i = 0; job.config.parallel.recompute && i < job.slices.count(); ++i) arenas.emplace_back(backend, bytes);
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

Footprint rehearse(const Job& job, int rank) {
  DryBackend backend;
  try {
    Worker worker(job, rank, backend, {}, {kPlenty, kPlenty, kPlenty, kPlenty});
    worker.step({.size = job.config.train.batch_size}, 1, 0);
    return worker.footprint();
  } catch (const std::length_error&) {
    throw InputError("a step of this model, at this train.batch_size, needs more memory than any machine has");
  }
}

Worker::Worker(const Job& job, int rank, Backend& backend, Connect connect, const ArenaSizes& sizes)
    : job_(job),
      context_(job.config, Place(job.mesh, rank), backend, std::move(connect), sizes.scratch, job.slices.count()),
      pipeline_(context_.groups.over({Axis::pp})),
      everyone_(context_.groups.over(all_axes())),
      stream_(context_.place, job.config.model),
      replay_(make_replay(job, backend, sizes.replay)),
      chunks_(make_chunks(context_, job.config, replay_)),
      optimizer_(with_parameters(context_), job.config),
      loss_scale_(context_.compute),
      data_sets_(backend) {
  // A smaller batch, or a later microbatch, never gives a rank a larger shard.
  const BatchNeeds most = needs(job.config.train.batch_size);
  Index images = 0;
  for (const Range& range : most.images) images += range.size();
  const Index image_size = job.config.model.image_size;
  inputs_.samples = context_.storage.take(most.samples.size(), sizeof(Sample), DType::u8);
  batch_images_ = context_.storage.take(images, 3 * image_size * image_size, DType::u8);
  const Range classes = context_.place.shard({0, job.config.model.num_labels}, logits_layout(context_.place).features);
  const bool has_head = pipeline_.index() + 1 == pipeline_.size();
  inputs_.logits = context_.storage.take(most.samples.size(), has_head ? classes.size() : 0, DType::f32);

  const StageSchedule& training = job.training[pipeline_.index()];
  const Index stream_rows = stream_.rows(microbatch(most.samples, 0)).size();
  for (int i = 0; i < training.tapes; ++i)
    tapes_.push_back({Arena(backend, sizes.tape), std::vector<Vit::Saved>(job.slices.count())});
  for (int i = 0; i < training.stashes; ++i) stashes_.emplace_back(context_, sizes.stash);
  for (int i = 0; i < std::max(training.mailboxes, job.evaluation[pipeline_.index()].mailboxes); ++i) {
    mailboxes_.push_back(context_.storage.take(stream_rows, stream_.features().size(), DType::f32));
  }
}

Footprint Worker::footprint() const {
  ArenaSizes sizes{.scratch = highest_peak(context_.scratches), .replay = highest_peak(replay_)};
  for (const Tape& tape : tapes_) sizes.tape = std::max(sizes.tape, tape.arena.peak());
  for (const Stash& stash : stashes_) sizes.stash = std::max(sizes.stash, stash.peak());
  Footprint footprint{.parameters = context_.parameters.value_bytes(),
                      .gradients = context_.parameters.grad_bytes(),
                      .optimizer = optimizer_.bytes(),
                      .activations = sizes.tape * std::ssize(tapes_) + sizes.stash * std::ssize(stashes_) +
                                     sizes.replay * std::ssize(replay_),
                      .buffers = context_.storage.bytes() + sizes.scratch * job_.slices.count(),
                      .arenas = sizes};
  for (const auto& [axes, group] : context_.groups.all()) {
    if (group.size() > 1) footprint.sent[axes] = group.bytes_sent();
  }
  return footprint;
}

// The batch is split over the data axes, then into microbatches and their slices, and then over the tensor axes.
BatchNeeds Worker::needs(Index batch_size) const {
  BatchNeeds needs{context_.place.shard({0, batch_size}, data_axes()), {}};
  for (int i = 0; i < job_.pipeline.microbatches; ++i) {
    for (int slice = 0; slice < job_.slices.count(); ++slice)
      needs.images.push_back(chunks_.front().images_of(job_.slices.samples(microbatch(needs.samples, i), slice)));
  }
  return needs;
}

Loader Worker::loader(const Dataset& dataset, Loader::Use use, LoaderOptions options) {
  Backend& backend = context_.backend;
  const bool stays = Loader::takes_stored_images(dataset, job_.config, use) && batch_images_.rows > 0 &&
                     dataset.size() <= backend.room_for_data() / batch_images_.cols;
  try {
    if (stays) options.resident = upload_images(dataset, batch_images_.cols, backend, data_sets_);
  } catch (const InputError& error) {
    throw std::runtime_error(error.what());  // other ranks do not know of this
  }
  return {dataset, job_.config, use, [this](Index batch_size) { return needs(batch_size); }, std::move(options)};
}

Totals Worker::step(const Batch& batch, Index number, double lr, const std::function<void()>& inspect,
                    const Loader* source) {
  const float scale = loss_scale_.value();
  const StepState state{static_cast<std::uint32_t>(number), static_cast<float>(lr),
                        scale / static_cast<float>(batch.size), scale};
  context_.groups.reset_counts();
  context_.run(Upload{&state, context_.state});
  load(batch);
  const auto work = [&] {
    context_.run(Zero{context_.totals});
    context_.parameters.expect_gradients(job_.pipeline.microbatches);
    execute(job_.training, true);
    context_.scatterer.finish();
    context_.parameters.sum_gradients();
    if (inspect) inspect();
    optimizer_.measure_gradients();
    everyone_.run(all_reduce(context_.totals));
    optimizer_.step();
  };
  inspect ? work() : routine(batch, true)(work);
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
    load(batch);
    context_.run(Zero{inputs_.logits});
    routine(batch, false)([this] { execute(job_.evaluation, false); });
    prefetch(loader);
    if (!inspect) continue;
    read_totals();  // so that a rank with no logits has finished its traffic too, before the caller waits for others
    if (!inspect(batch, context_.parameters.download(inputs_.logits.row_range({0, inputs_.positions.size()})))) break;
  }
  everyone_.run(all_reduce(context_.totals));
  return read_totals();
}

Totals Worker::read_totals() {
  Totals totals;
  context_.run(Download{context_.totals, &totals});
  return totals;
}

Tensor Worker::mailbox(int number, int microbatch_number) const {
  const Rows rows = stream_.rows(microbatch(inputs_.positions, microbatch_number));
  return mailboxes_[number].row_range({0, rows.size()});
}

void Worker::load(const Batch& batch) {
  inputs_.positions = context_.place.shard({0, batch.size}, data_axes());
  inputs_.images = batch.resident.given() ? batch.resident : batch_images_;
  context_.run(Upload{batch.samples.data(), inputs_.samples.row_range({0, std::ssize(batch.samples)})});
  const Tensor images = batch_images_.reshaped(1, std::ssize(batch.images));
  if (std::exchange(prefetched_, {}) == std::pair{batch.images.data(), batch.number} && images.size() > 0)
    return gpu_->take_prefetched(images);
  context_.run(Upload{batch.images.data(), images});
}

void Worker::prefetch(const Loader& loader) {
  const Batch* next = gpu_ != nullptr ? loader.peek() : nullptr;
  if (next == nullptr || next->images.empty()) return;
  gpu_->prefetch(next->images.data(), std::ssize(next->images));
  prefetched_ = {next->images.data(), next->number};
}

// The operations depend on nothing else: what changes from step to step is in the backend's memory.
const Routine& Worker::routine(const Batch& batch, bool training) {
  Routine& routine = routines_[{batch.size, batch.resident.data, training}];
  if (!routine) routine = context_.backend.routine();
  return routine;
}

void Worker::execute(const Schedule& schedule, bool training) {
  context_.gatherer.begin_walk(training);
  run_stage(
      schedule[pipeline_.index()], pipeline_,
      [this](const Transfer& transfer) { return mailbox(transfer.mailbox, transfer.microbatch); },
      [&](const Task& task) { run(task, training); });
}

void Worker::run(const Task& task, bool training) {
  using enum Task::Kind;
  if (task.kind == backward_weight) return stashes_[task.stash].finish();
  Tape& tape = tapes_[task.tape];
  if (task.kind == forward) tape.arena.clear();
  const Range samples = microbatch(inputs_.positions, task.microbatch);
  const Vit& chunk = chunks_[task.chunk];
  context_.slices.run(job_.slices.count(), [&](int slice) {
    const Pass pass{inputs_, job_.slices.samples(samples, slice), training, tape.arena,
                    task.kind == backward_input ? &stashes_[task.stash] : nullptr};
    const Tensor stream = stream_.slice(mailbox(task.mailbox, task.microbatch), samples, pass.samples);
    task.kind == forward ? chunk.forward(pass, stream, tape.saved[slice])
                         : chunk.backward(pass, stream, tape.saved[slice]);
  });
}

}  // namespace vit
