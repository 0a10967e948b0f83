#include "lib/train/train.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <chrono>
#include <cmath>

#include "lib/checkpoint/export.hpp"
#include "lib/checkpoint/saver.hpp"
#include "lib/checkpoint/shares.hpp"
#include "lib/io/error.hpp"
#include "lib/io/units.hpp"
#include "lib/optim/learning_rate.hpp"
#include "lib/train/evaluation.hpp"
#include "lib/train/profiler.hpp"
#include "lib/train/ranks_file.hpp"
#include "lib/train/resume.hpp"
#include "lib/train/signals.hpp"

namespace vit {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

// What rank 0 has found in the folder.
struct Found {
  std::vector<Index> checkpoints;
  Index model_step = 0;
};

Found open_folder(const Config& config, const World& world, std::optional<RunFolder>& folder) {
  world.together([&] {
    if (world.rank() == 0) folder.emplace(config);
  });
  std::array sizes{folder ? std::ssize(folder->checkpoints()) : 0, folder ? folder->model_step() : 0};
  world.max(sizes);
  Found found{folder ? folder->checkpoints() : std::vector<Index>(sizes[0]), sizes[1]};
  world.max(found.checkpoints);
  return found;
}

class Run {
 public:
  Run(const Job& job, const World& world)
      : job_(job),
        config_(job.config),
        world_(world),
        shelf_(config_.output.dir),
        found_(open_folder(config_, world, folder_)),
        plan_(plan_shares(config_, job.mesh, Optimizer::slot_names(config_))),
        launch_(job, world, world.connector(), 0,
                {.first_weights = found_.checkpoints.empty(),
                 .host_bytes = Saver::buffer_bytes(config_, plan_, world.rank())}),
        worker_(launch_.worker()),
        console_(launch_.console()),
        training_(launch_.loader(Loader::Use::training)),
        test_(launch_.loader(Loader::Use::evaluation)),
        last_step_(std::min(config_.train.epochs * training_.batches_per_epoch(),
                            config_.train.max_steps.value_or(kMostSteps))) {}

  Outcome go() {
    const Clock::time_point start = Clock::now();
    const std::string model = RunFolder::model_path(config_);
    if (!found_.checkpoints.empty()) step_ = resume(config_, world_, launch_, found_.checkpoints);
    if (finished()) {
      console_.say(fmt::format(
          "this run has already finished, at step {}, and its model is in {}. Raise train.epochs or train.max_steps to "
          "go on, or start a new run with --set output.dir=FOLDER",
          found_.model_step, model));
      return Outcome::done;
    }
    if (step_ == 0) launch_.check_images();
    begin();
    if (const char* signal = take_steps()) {
      console_.say(fmt::format("stopped on {} after step {}, which is saved in {}; the same command continues the run",
                               signal, step_, shelf_.path(step_)));
      return Outcome::stopped;
    }
    worker_.optimizer().with_average([&] { export_model(model, config_, step_, worker_.context(), world_); });
    std::array peak{peak_resident_bytes()};
    world_.max(peak);
    console_.say(fmt::format("done in {}, with at most {} resident on a rank; the model is in {}",
                             format_duration(seconds_since(start)), format_bytes(peak[0]), model));
    if (!config_.model.stem_channels.empty())
      console_.say("a model with a stem has no Hugging Face equivalent; model.init_from, eval and predict load it");
    return Outcome::done;
  }

 private:
  static constexpr Index kMostSteps = std::numeric_limits<std::uint32_t>::max();

  // The model is the last thing that a run writes.
  bool finished() const {
    if (found_.model_step >= std::max(step_, last_step_)) return true;
    if (found_.model_step == 0 || step_ > 0) return false;
    throw InputError(fmt::format("{}, which already holds a run's model, and no checkpoint to continue from. {}",
                                 config_.quote("output.dir"), kHowToStartAnew));
  }

  void begin() {
    Index evaluated = 0;
    world_.together([&] { evaluated = folder_ && folder_->begin(step_) ? 1 : 0; });
    world_.max({&evaluated, 1});
    evaluated_ = step_ == 0 || evaluated != 0;
    world_.together([&] {
      if (config_.checkpoint.keep == 0 || access(shelf_.folder().c_str(), W_OK) == 0) return;
      const std::string cause = std::generic_category().message(errno);
      throw InputError(
          fmt::format("{}: cannot write: {}. Every rank writes its part of a checkpoint, so all hosts must share "
                      "output.dir, unless "
                      "checkpoint.keep is 0",
                      shelf_.folder(), cause));
    });
    plan_.data = launch_.data_checksum();
    saver_.emplace(config_, world_, launch_.backend(), plan_,
                   share_of(plan_, world_.rank(), worker_.context().parameters, worker_.optimizer().slots()),
                   [this] { folder_->sync(); });

    launch_.introduce();
    if (folder_ && !folder_->lockable())
      console_.warn("this file system has no locks, so nothing keeps a second run out of " + config_.output.dir);
    console_.say(fmt::format("run      {}, at {} an epoch, into {}", counted(last_step_, "step"),
                             format_count(training_.batches_per_epoch()), config_.output.dir));
    if (step_ > 0) console_.say(fmt::format("resume   after step {}, from {}", step_, shelf_.path(step_)));
  }

  // Returns the signal that stopped the run before its end, if one did. A step is saved before it is evaluated, so a
  // stop is quick, and the evaluation is the first thing that the resumed run does.
  const char* take_steps() try {
    const Index first_step = step_ + 1;
    for (Clock::time_point start = Clock::now();;) {
      if (!evaluated_ && (ends_epoch() || step_ >= last_step_)) {
        const Clock::time_point before = Clock::now();
        evaluate();
        start += Clock::now() - before;
      }
      if (step_ >= last_step_) return nullptr;
      train_step(start);
      profiler_.report_if_due(step_ == last_step_);
      if (step_ == first_step || ends_epoch() || step_ == last_step_)
        write_ranks_file(job_, world_, launch_, last_step_);
      start = Clock::now();  // so the next step's time includes what saving takes
      const char* signal = step_ < last_step_ ? agree_on_stop(world_) : nullptr;
      save_if_due(signal != nullptr || step_ == last_step_);
      if (signal != nullptr) return signal;
    }
  } catch (const InputError&) {  // an image cannot be read
    saver_->finish();
    throw;
  }

  bool ends_epoch() const { return step_ % training_.batches_per_epoch() == 0; }

  void save_if_due(bool stopping) {
    const bool due = stopping || ends_epoch() || step_ % config_.checkpoint.every_steps.value_or(kMostSteps) == 0;
    if (!due) return saver_->advance();
    const LossScale& scale = worker_.loss_scale();
    saver_->save({step_, scale.value(), scale.calm_steps()}, stopping ? Saver::Pace::at_once : Saver::Pace::overlapped);
  }

  // A run that diverges keeps the checkpoint that it was writing.
  void check(const Totals& totals, const std::string& loss_name) {
    if (!std::isfinite(totals.loss + totals.grad_squares)) saver_->finish();
    require_finite(totals, loss_name, step_);
  }

  void train_step(Clock::time_point start) {
    const Batch& batch = training_.get(step_++);
    StepRecord record{.step = step_,
                      .epoch = ceil_div(step_, training_.batches_per_epoch()),
                      .lr = learning_rate(config_, training_.batches_per_epoch(), step_),
                      .images = batch.size};
    Totals totals;
    profiler_.step(last_step_ - step_, [&] { totals = worker_.step(batch, step_, record.lr, {}, &training_); });
    evaluated_ = false;
    if (config_.precision == Precision::fp16) record.loss_scale = worker_.loss_scale().value();
    check(totals, "loss");
    record.loss = totals.loss / totals.samples;
    record.grad_norm = std::sqrt(totals.grad_squares);
    add_traffic(record);
    record.seconds = seconds_since(start);
    if (folder_) folder_->record(record);
    console_.progress(record, last_step_);
  }

  void evaluate() {
    Score result;
    worker_.optimizer().with_average([&] { result = score(job_, world_, worker_, test_, *launch_.data().test); });
    const Totals& totals = result.totals;
    check(totals, "test loss");
    if (folder_) folder_->record(step_, result.confusion);  // before the line that marks the step as evaluated
    const EvalRecord record{step_, totals.loss / totals.samples, static_cast<Index>(totals.correct),
                            static_cast<Index>(totals.samples)};
    if (folder_) folder_->record(record);
    if (folder_ && step_ >= last_step_) folder_->sync();  // before the model says that the run has finished
    console_.say(fmt::format("epoch {}  step {}  test loss {:.4f}  accuracy {:.2f}% ({} of {})",
                             ceil_div(step_, training_.batches_per_epoch()), step_, record.loss,
                             100 * record.accuracy(), format_count(record.correct), format_count(record.total)));
    saver_->advance();
  }

  // Stages have different groups, so ranks compare them by their axes, as the bits of an index.
  void add_traffic(StepRecord& record) const {
    std::array<Index, std::size_t{1} << kAxisCount> most{};  // no axes, at index 0, stands for all groups together
    for (const auto& [axes, bytes] : worker_.footprint().sent) {
      std::size_t bits = 0;
      for (const Axis axis : axes) bits |= 1U << static_cast<unsigned>(axis);
      most[bits] = bytes;
      most[0] += bytes;
    }
    world_.max(most);
    record.comm_bytes = most[0];
    for (std::size_t bits = 1; bits < most.size(); ++bits) {
      if (most[bits] == 0) continue;
      Axes axes = all_axes();
      std::erase_if(axes, [&](Axis axis) { return (bits >> static_cast<unsigned>(axis) & 1U) == 0; });
      record.group_bytes[job_.mesh.name(axes)] = most[bits];
    }
  }

  const Job& job_;
  const Config& config_;
  const World& world_;
  Shelf shelf_;
  std::optional<RunFolder> folder_;  // on rank 0
  Found found_;
  Manifest plan_;
  Launch launch_;
  Worker& worker_;
  Console& console_;
  Loader training_;
  Loader test_;
  Index last_step_;
  Index step_ = 0;  // the last that was taken
  bool evaluated_ = true;
  std::optional<Saver> saver_;
  Profiler profiler_{config_, world_, launch_};
};

}  // namespace

Outcome train(const Job& job, const World& world) {
  Run run(job, world);
  Outcome outcome{};
  World::guard([&] { outcome = run.go(); });
  return outcome;
}

}  // namespace vit
