#include "lib/engine/train.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <chrono>
#include <cmath>
#include <utility>

#include "lib/base/error.hpp"
#include "lib/base/units.hpp"
#include "lib/checkpoint/export.hpp"
#include "lib/checkpoint/saver.hpp"
#include "lib/checkpoint/write_plan.hpp"
#include "lib/config/run_files.hpp"
#include "lib/engine/best_model.hpp"
#include "lib/engine/data_wait.hpp"
#include "lib/engine/evaluation.hpp"
#include "lib/engine/interruption.hpp"
#include "lib/engine/profiler.hpp"
#include "lib/engine/ranks_file.hpp"
#include "lib/engine/resume.hpp"
#include "lib/engine/run_folder.hpp"
#include "lib/optim/learning_rate.hpp"
#include "lib/platform/memory.hpp"
#include "lib/platform/signals.hpp"

namespace vit {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

// What rank 0 has found in the folder.
struct Found {
  std::vector<Index> checkpoints;
  Index model_step = 0;
};

Found open_folder(const Job& job, const std::optional<RunRecord>& earlier, const World& world, bool overwrite,
                  std::optional<RunFolder>& folder) {
  world.together([&] {
    if (world.rank() == 0) folder.emplace(job, earlier, overwrite);
  });
  std::array sizes{folder ? std::ssize(folder->checkpoints()) : 0, folder ? folder->model_step() : 0};
  world.max(sizes);
  Found found{folder ? folder->checkpoints() : std::vector<Index>(sizes[0]), sizes[1]};
  world.max(found.checkpoints);
  return found;
}

std::string saving_times(const Config& config) {
  const CheckpointConfig& checkpoint = config.checkpoint;
  std::vector<std::string> times{checkpoint.every_epochs == 1 ? "after each epoch"
                                                              : "every " + counted(checkpoint.every_epochs, "epoch")};
  if (config.train.eval_every_steps && checkpoint.every_epochs == 1) times.emplace_back("before each evaluation");
  if (checkpoint.every_steps) times.push_back("every " + counted(*checkpoint.every_steps, "step"));
  if (checkpoint.every_minutes) times.push_back(fmt::format("every {:g} min", *checkpoint.every_minutes));
  return fmt::format("{}", fmt::join(times, ", and "));
}

class Run {
 public:
  Run(const Job& job, const std::optional<RunRecord>& earlier, const World& world, bool overwrite)
      : job_(job),
        config_(job.config),
        earlier_(earlier),
        world_(world),
        overwrite_(overwrite),
        directory_(config_.output.dir),
        found_(open_folder(job, earlier, world, overwrite, folder_)),
        plan_(make_write_plan(job.parameters(), job.mesh,
                              [this](const Training& training) {
                                return Optimizer::slot_names(config_.optimizer, config_.train, training);
                              })),
        launch_(job, world, world.connector(), 0,
                {.first_weights = found_.checkpoints.empty(),
                 .host_bytes = Saver::buffer_bytes(config_, plan_, world.rank())}),
        worker_(launch_.worker()),
        console_(launch_.console()),
        training_(launch_.loader(Use::training)),
        test_(launch_.loader(Use::evaluation)),
        last_step_(std::min(config_.train.planned_steps(training_.batches_per_epoch()),
                            config_.train.max_steps.value_or(kMostSteps))),
        steps_between_evaluations_(config_.train.steps_between_evaluations(training_.batches_per_epoch())),
        best_(config_, world, !found_.checkpoints.empty() || found_.model_step > 0,
              folder_ ? folder_->evaluations() : std::vector<Index>{}) {
    worker_.autotune_next_step();
  }

  Outcome go() {
    const Clock::time_point start = Clock::now();
    const std::string model = RunFolder::model_path(config_);
    if (!found_.checkpoints.empty()) {
      directory_.require_shared(world_);  // or parts that a rank cannot see would be taken for damage
      step_ = resume(config_, world_, launch_, found_.checkpoints);
      if (!earlier_)
        throw InputError(
            fmt::format("{}, which another run has just written to. Try again", config_.quote("output.dir")));
    } else if (found_.model_step == 0) {
      launch_.check_data();
    }
    const RunRecord record = record_run();
    saved_step_ = step_;
    if (found_.model_step >= step_ && best_.is_out_of_patience(found_.model_step)) {
      console_.say(
          fmt::format("this run has stopped early, at step {}, and {}. Raise train.early_stopping_patience to go on",
                      found_.model_step, best_.text()));
      return Outcome::done;
    }
    if (finished()) {
      console_.say(fmt::format(
          "this run has already finished, at step {}, and its model is in {}. Raise {} or train.max_steps to "
          "go on, replace it with --overwrite, or start a new run with --set output.dir=FOLDER",
          found_.model_step, model, length_key()));
      return Outcome::done;
    }
    begin(record);
    const Index resumed_step = step_;
    if (const char* signal = take_steps()) {
      // scripts/slurm/run.sh looks for "is saved in" and "was saved earlier".
      console_.say(fmt::format("stopped on {} after step {}, which {} in {}; the same command{} continues the run",
                               signal, step_, step_ > resumed_step ? "is saved" : "was saved earlier",
                               directory_.path(step_), overwrite_ ? " without --overwrite" : ""));
      return Outcome::stopped;
    }
    export_to(model, hub_files());
    std::array peak{peak_resident_bytes()};
    world_.max(peak);
    console_.say(fmt::format("done in {}, with at most {} resident on a rank; the model is in {}",
                             format_duration(seconds_since(start)), format_bytes(peak[0]), model));
    if (best_.step() > 0) console_.say(best_.text());
    if (const std::optional<std::string> note = job_.model->export_note(config_)) console_.say(*note);
    return Outcome::done;
  }

 private:
  static constexpr Index kMostSteps = std::numeric_limits<std::uint32_t>::max();

  const char* length_key() const { return config_.train.steps ? "train.steps" : "train.epochs"; }

  HubFiles hub_files() const { return folder_ ? folder_->hub_files() : HubFiles{}; }

  void export_to(const std::string& folder, const HubFiles& files) {
    worker_.optimizer().with_ema(
        [&] { export_model(folder, files, step_, config_.output, job_.parameters(), worker_.context(), world_); });
  }

  // The model is the last thing that a run writes.
  bool finished() const {
    const std::string too_few = config_.quote(config_.train.max_steps == last_step_ ? "train.max_steps" : length_key());
    const Index reached = std::max(step_, found_.model_step);
    if (reached > last_step_) {
      throw InputError(fmt::format(
          "{}, which ends the run at step {}, but the run in {} is already at step {} and cannot go back. {}", too_few,
          last_step_, config_.output.dir, reached, kHowToStartAnew));
    }
    if (found_.model_step == last_step_) return true;
    if (found_.model_step == 0 || step_ > 0) return false;
    throw InputError(fmt::format("{}, which already holds a run's model, and no checkpoint to continue from. {}",
                                 config_.quote("output.dir"), kHowToStartAnew));
  }

  RunRecord record_run() {
    constexpr Index kQuickBytes = Index{1} << 30U;
    const std::shared_ptr<const FileSet>& files = launch_.listing().files;
    if (!earlier_ && files && files->bytes() > kQuickBytes)
      console_.say(fmt::format("reading the data's {} once, for its checksum", format_bytes(files->bytes())));
    return make_record(job_, earlier_, world_, launch_.data_threads());
  }

  void begin(const RunRecord& record) {
    world_.together([&] {
      if (folder_) folder_->create();
    });
    if (step_ == 0 && config_.checkpoint.keep > 0) directory_.require_shared(world_);
    History history;
    world_.together([&] {
      if (folder_) history = folder_->begin(step_, record);
    });
    Index evaluated = history.evaluated ? 1 : 0;
    world_.max({&evaluated, 1});
    evaluated_ = step_ == 0 || evaluated != 0;
    best_.forget_evaluations_after(step_);
    HubFiles files = hub_files();
    files[kRecordFile] = record.to_json();
    saver_.emplace(config_, world_, launch_.backend(), plan_,
                   tensors_to_write(plan_, world_.rank(), worker_.context().parameters, worker_.optimizer().slots()),
                   files, [this] { folder_->sync(); });
    launch_.introduce();
    if (folder_) introduce(history);
  }

  void introduce(const History& history) {
    const std::string& folder = config_.output.dir;
    if (folder_->has_damaged_model())
      console_.warn(RunFolder::model_path(config_) +
                    " has a file that is missing or cut short, so it is exported again");
    if (history.steps < step_) {
      console_.warn(fmt::format("{}/{} lacks {} of the {} taken so far, so the run's curves are incomplete", folder,
                                kMetricsFile, format_count(step_ - history.steps), counted(step_, "step")));
    }
    console_.say(fmt::format("run      {}, at {} an epoch, into {}", counted(last_step_, "step"),
                             format_count(training_.batches_per_epoch()), folder));
    if (config_.checkpoint.keep == 0) {
      console_.say("save     never, since checkpoint.keep is 0, so a stop loses all steps from here on");
    } else {
      console_.say("save     " + saving_times(config_) + "\nstop     " + how_to_stop());
    }
    if (step_ > 0) console_.say(fmt::format("resume   after step {}, from {}", step_, directory_.path(step_)));
    if (earlier_) note_new_rate(earlier_->config);
    if (history.last_step > step_) {
      console_.say(fmt::format("lost     steps {} to {}, which the last launch took and no whole checkpoint holds",
                               step_ + 1, history.last_step));
    }
  }

  // A decay spans the run, so the rate also jumps when the run's length changes.
  void note_new_rate(const Config& earlier) {
    const auto rate = [&](const Config& config, Index step) {
      return learning_rate(config, training_.batches_per_epoch(), step);
    };
    if (step_ >= last_step_ || rate(earlier, step_) == rate(config_, step_)) return;
    console_.say(
        fmt::format("rate     the schedule has changed, so it goes from {:.3g} at step {} to {:.3g} at step {}",
                    rate(earlier, step_), step_, rate(config_, step_ + 1), step_ + 1));
  }

  void warn_of_changed_files() {
    launch_.warn_of_replaced_files();
    if (folder_ && !folder_->has_history() && std::exchange(has_history_, false)) {
      console_.warn(
          fmt::format("{}/{} has been removed or replaced, so this launch's steps are no longer recorded in it",
                      config_.output.dir, kMetricsFile));
    }
  }

  // Returns the signal that stopped the run before its end, if one did. A step is saved before it is evaluated, so a
  // stop or a kill loses only the evaluation, which is the first thing that the resumed run does.
  const char* take_steps() try {
    const Index first_step = step_ + 1;
    saved_ = Clock::now();
    for (Clock::time_point start = Clock::now();;) {
      if (!evaluated_ && is_time_to_evaluate()) {
        const Clock::time_point before = Clock::now();
        if (const char* signal = evaluate()) {
          save(Saver::Pace::at_once);
          return signal;
        }
        start += Clock::now() - before;
      }
      if (step_ < last_step_ && best_.is_out_of_patience(step_)) stop_early();
      if (step_ >= last_step_) return nullptr;
      if (const char* signal = train_step(start)) {
        save(Saver::Pace::at_once);
        return signal;
      }
      profiler_.report_if_due(step_ == last_step_);
      if (step_ == first_step || ends_epoch() || step_ == last_step_)
        write_ranks_file(job_, world_, launch_, last_step_);
      start = Clock::now();  // so the next step's time includes what saving takes
      const char* signal = step_ < last_step_ ? agree_on_stop(world_) : nullptr;
      save_if_due(signal != nullptr || step_ == last_step_);
      if (signal != nullptr) return signal;
    }
  } catch (const InputError& error) {  // a data file cannot be read, or has changed
    save(Saver::Pace::at_once);
    if (step_ == 0 || config_.checkpoint.keep == 0) throw;
    throw InputError(fmt::format("{}. The run is saved after step {}", error.what(), step_));
  }

  void stop_early() {
    console_.say(fmt::format("stopping early, after {} without a better {}",
                             counted(config_.train.early_stopping_patience.value_or(0), "evaluation"),
                             config_.show("train.metric_for_best_model")));
    last_step_ = step_;
    save(Saver::Pace::at_once);
    write_ranks_file(job_, world_, launch_, last_step_);
    if (folder_) folder_->sync();
  }

  bool ends_epoch() const { return step_ % training_.batches_per_epoch() == 0; }

  bool is_time_to_evaluate() const { return step_ >= last_step_ || step_ % steps_between_evaluations_ == 0; }

  bool is_time_to_save() const {
    const std::optional<double>& minutes = config_.checkpoint.every_minutes;
    Index due = minutes && seconds_since(saved_) >= 60 * *minutes ? 1 : 0;
    world_.max({&due, 1});
    return due != 0;
  }

  // Only steps overlap the writing, so the checkpoint before an evaluation is committed at once.
  void save_if_due(bool stopping) {
    const Index epochs = config_.checkpoint.every_epochs;
    const bool at_once =
        stopping || step_ % (epochs * training_.batches_per_epoch()) == 0 || (epochs == 1 && is_time_to_evaluate());
    if (!at_once && step_ % config_.checkpoint.every_steps.value_or(kMostSteps) != 0 && !is_time_to_save())
      return saver_->advance();
    warn_of_changed_files();
    save(at_once ? Saver::Pace::at_once : Saver::Pace::overlapped);
  }

  void save(Saver::Pace pace) {
    if (std::exchange(saved_step_, step_) == step_) return saver_->finish();
    const LossScale& scale = worker_.loss_scale();
    saver_->save({step_, scale.value(), scale.calm_steps()}, pace);
    saved_ = Clock::now();
  }

  // A run that diverges keeps the checkpoint that it was writing.
  void check(const Totals& totals, const std::string& loss_name) {
    if (!std::isfinite(totals.loss + totals.grad_squares)) saver_->finish();
    require_finite(totals, loss_name, step_, job_);
  }

  // Returns the signal that has made it give up the step, if one has.
  const char* train_step(Clock::time_point start) {
    if (const char* signal = step_ > 0 ? wait_for_batch(training_, world_) : nullptr) return signal;
    const Batch& batch = training_.get(step_);
    const Index step = step_ + 1;
    StepRecord record{.step = step,
                      .epoch = ceil_div(step, training_.batches_per_epoch()),
                      .lr = learning_rate(config_, training_.batches_per_epoch(), step)};
    const LossScale scale = worker_.loss_scale();
    const std::function<void()> before_update =
        step_ > 0 && interruptible_ ? let_signal_end_step(worker_.context()) : nullptr;
    Totals totals;
    profiler_.step(last_step_ - step,
                   [&] { totals = worker_.step(batch, step, record.lr, before_update, &training_); });
    if (const char* signal = before_update && std::isnan(totals.grad_squares) ? agree_on_stop(world_) : nullptr) {
      worker_.loss_scale().restore(scale.value(), scale.calm_steps());
      return signal;
    }
    step_ = step;
    evaluated_ = false;
    if (config_.precision == Precision::fp16) record.loss_scale = worker_.loss_scale().value();
    check(totals, "loss");
    record.targets = static_cast<Index>(totals.targets);
    record.loss = totals.loss / totals.targets;
    record.grad_norm = std::sqrt(totals.grad_squares);
    add_traffic(record);
    record.seconds = seconds_since(start);
    if (folder_) folder_->record(record);
    console_.progress(job_.task(), record, last_step_);
    if (const auto line = data_wait_.note(world_, batch.seconds, record.seconds)) console_.say(*line);
    return nullptr;
  }

  // Returns a signal that has come meanwhile, unless the run is complete.
  const char* evaluate() {
    const char* signal = nullptr;
    std::function<void()> end_batch;
    Index batches = 0;
    const auto stop = [&] {
      end_batch();
      signal = agree_on_stop(world_);
      if (signal == nullptr && ++batches < test_.batches_per_epoch())
        end_batch = let_signal_end_step(worker_.context());
      return signal != nullptr;
    };
    const std::unique_ptr<Scorer> scorer = launch_.data().scorer(config_);
    Totals totals;
    worker_.optimizer().with_ema([&] {
      end_batch = let_signal_end_step(worker_.context());
      totals = vit::evaluate(job_, world_, worker_, test_, *scorer, stop);
    });
    if (signal != nullptr && (std::isnan(totals.loss) || static_cast<Index>(totals.targets) < test_.targets()))
      return signal;
    check(totals, "evaluation's loss");
    const EvalRecord record(job_.task(), launch_.listing().scored, totals, *scorer);
    if (best_.offer(step_, record)) {
      HubFiles files = hub_files();
      files[kScoreFile] = best_.record_text();
      export_to(best_.path(), files);
    }
    if (folder_) folder_->record(step_, record, *scorer);
    if (folder_ && step_ >= last_step_) folder_->sync();  // before the model says that the run has finished
    console_.say(
        fmt::format("epoch {}  step {}  {}", ceil_div(step_, training_.batches_per_epoch()), step_, record.text()));
    warn_of_changed_files();
    return step_ < last_step_ ? signal : nullptr;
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
  const std::optional<RunRecord>& earlier_;
  const World& world_;
  bool overwrite_;
  CheckpointDirectory directory_;
  std::optional<RunFolder> folder_;  // on rank 0
  Found found_;
  Manifest plan_;
  Launch launch_;
  Worker& worker_;
  Console& console_;
  Loader training_;
  Loader test_;
  Index last_step_;
  Index steps_between_evaluations_;
  BestModel best_;
  bool interruptible_ = launch_.on_cpu() || gains_nothing_from_a_graph(job_);
  DataWait data_wait_;
  Index step_ = 0;  // the last that was taken
  Index saved_step_ = 0;
  bool evaluated_ = true;
  bool has_history_ = true;
  Clock::time_point saved_;  // when the last checkpoint was begun, or the steps were
  std::optional<Saver> saver_;
  Profiler profiler_{config_, world_, launch_};
};

}  // namespace

Outcome train(const Job& job, const std::optional<RunRecord>& earlier, const World& world, bool overwrite) {
  Run run(job, earlier, world, overwrite);
  Outcome outcome{};
  World::guard([&] { outcome = run.go(); });
  return outcome;
}

}  // namespace vit
