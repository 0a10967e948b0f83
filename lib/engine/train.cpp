#include "lib/engine/train.hpp"

#include <fmt/format.h>

#include "lib/base/units.hpp"
#include "lib/config/run_files.hpp"
#include "lib/engine/checkpointer.hpp"
#include "lib/engine/evaluator.hpp"
#include "lib/engine/ranks_file.hpp"
#include "lib/engine/stepper.hpp"
#include "lib/optim/learning_rate.hpp"
#include "lib/platform/memory.hpp"
#include "lib/platform/signals.hpp"

namespace vit {
namespace {

// The model is the last thing that a run writes. Throws InputError if the run has gone too far, or cannot go on.
bool has_ended(const Run& run, const Evaluator& evaluator) {
  const Config& config = run.config;
  const Index model_step = run.found.model_step;
  const char* length_key = config.train.steps ? "train.steps" : "train.epochs";
  if (model_step >= run.step && evaluator.is_out_of_patience(model_step)) {
    run.console.say(
        fmt::format("this run has stopped early, at step {}, and {}. Raise train.early_stopping_patience to go on",
                    model_step, evaluator.best_model().value_or("")));
    return true;
  }
  if (const Index reached = std::max(run.step, model_step); reached > run.last_step) {
    throw InputError(
        fmt::format("{}, which ends the run at step {}, but the run in {} is already at step {} and cannot go back. {}",
                    config.quote(config.train.max_steps == run.last_step ? "train.max_steps" : length_key),
                    run.last_step, config.output.dir, reached, kHowToStartAnew));
  }
  if (model_step == run.last_step) {
    run.console.say(
        fmt::format("this run has already finished, at step {}, and its model is in {}. Raise {} or train.max_steps to "
                    "go on, replace it with --overwrite, or start a new run with --set output.dir=FOLDER",
                    model_step, RunFolder::model_path(config), length_key));
    return true;
  }
  if (model_step == 0 || run.step > 0) return false;
  throw InputError(fmt::format("{}, which already holds a run's model, and no checkpoint to continue from. {}",
                               config.quote("output.dir"), kHowToStartAnew));
}

// On rank 0.
void introduce(const Run& run, const History& history, const Checkpointer& checkpointer) {
  const Config& config = run.config;
  Console& console = run.console;
  const Index step = run.step;
  if (run.folder->has_damaged_model())
    console.warn(RunFolder::model_path(config) + " has a file that is missing or cut short, so it is exported again");
  if (history.steps < step) {
    console.warn(fmt::format("{}/{} lacks {} of the {} taken so far, so the run's curves are incomplete",
                             config.output.dir, kMetricsFile, format_count(step - history.steps),
                             counted(step, "step")));
  }
  console.say(fmt::format("run      {}, at {} an epoch, into {}", counted(run.last_step, "step"),
                          format_count(run.steps_per_epoch()), config.output.dir));
  console.say(config.checkpoint.keep == 0
                  ? "save     never, since checkpoint.keep is 0, so a stop loses all steps from here on"
                  : "save     " + checkpointer.times() + "\nstop     " + how_to_stop());
  if (step > 0) console.say(fmt::format("resume   after step {}, from {}", step, run.directory.path(step)));

  // A decay spans the run, so the rate also jumps when the run's length changes.
  const auto rate = [&](const Config& of, Index at) { return learning_rate(of, run.steps_per_epoch(), at); };
  if (run.earlier && step < run.last_step && rate(run.earlier->config, step) != rate(config, step)) {
    console.say(fmt::format("rate     the schedule has changed, so it goes from {:.3g} at step {} to {:.3g} at step {}",
                            rate(run.earlier->config, step), step, rate(config, step + 1), step + 1));
  }
  if (history.last_step > step) {
    console.say(fmt::format("lost     steps {} to {}, which the last launch took and no whole checkpoint holds",
                            step + 1, history.last_step));
  }
}

// Returns the signal that stopped the run before its end, if one did. A step is saved before it is evaluated, so a
// stop or a kill loses only the evaluation, which is the first thing that the resumed run does.
const char* take_steps(Run& run, Checkpointer& checkpointer, Evaluator& evaluator, bool is_evaluated) try {
  Stepper stepper(run);
  for (Clock::time_point start = Clock::now();; is_evaluated = false) {
    if (!is_evaluated && run.is_time_to_evaluate()) {
      const Clock::time_point before = Clock::now();
      if (const char* signal = evaluator.evaluate()) return signal;
      start += Clock::now() - before;
    }
    if (run.step < run.last_step && evaluator.is_out_of_patience(run.step)) {
      run.console.say(fmt::format("stopping early, after {} without a better {}",
                                  counted(run.config.train.early_stopping_patience.value_or(0), "evaluation"),
                                  run.config.show("train.metric_for_best_model")));
      write_ranks_file(run.job, run.world, run.launch, run.last_step = run.step);
    }
    if (run.step >= run.last_step) return nullptr;
    if (const char* signal = stepper.step(start)) return signal;
    start = Clock::now();  // so the next step's time includes what saving takes
    const char* signal = run.step < run.last_step ? agree_on_stop(run.world) : nullptr;
    checkpointer.save_if_due(signal != nullptr || run.step == run.last_step);
    if (signal != nullptr) return signal;
  }
} catch (const InputError& error) {  // a data file cannot be read, or has changed
  checkpointer.save();
  if (run.step == 0 || run.config.checkpoint.keep == 0) throw;
  throw InputError(fmt::format("{}. The run is saved after step {}", error.what(), run.step));
} catch (const Diverged&) {
  checkpointer.finish();
  throw;
}

Outcome train(Run& run) {
  constexpr Index kQuickBytes = Index{1} << 30U;
  const Clock::time_point start = Clock::now();
  Evaluator evaluator(run);
  if (!run.found.checkpoints.empty()) run.resume();
  if (run.step > 0 && !run.earlier)
    throw InputError(run.config.quote("output.dir") + ", which another run has just written to. Try again");
  if (run.step == 0 && run.found.model_step == 0) run.launch.check_data();
  if (const auto& files = run.launch.listing().files; !run.earlier && files && files->bytes() > kQuickBytes)
    run.console.say(fmt::format("reading the data's {} once, for its checksum", format_bytes(files->bytes())));
  const RunRecord record = make_record(run.job, run.earlier, run.world, run.launch.data_threads());
  if (has_ended(run, evaluator)) return Outcome::done;

  const History history = run.begin(record);
  const Index resumed_step = run.step;
  evaluator.forget_after(run.step);
  Checkpointer checkpointer(run, record);
  run.launch.introduce();
  if (run.folder) introduce(run, history, checkpointer);
  const char* signal = take_steps(run, checkpointer, evaluator, history.evaluated);
  checkpointer.save();
  if (signal != nullptr && run.step == 0) {
    run.console.say(fmt::format("stopped on {} before the first step", signal));
    return Outcome::stopped;
  }
  if (signal != nullptr) {
    run.console.say(fmt::format("stopped on {} after step {}, which {} in {}; the same command{} continues the run",
                                signal, run.step, run.step > resumed_step ? "is saved" : "was saved earlier",
                                run.directory.path(run.step), run.overwrite ? " without --overwrite" : ""));
    return run.step > resumed_step ? Outcome::stopped_with_new_steps : Outcome::stopped;
  }
  if (run.folder) run.folder->sync();
  const std::string model = RunFolder::model_path(run.config);
  run.export_adapter_as(kAdapterFolder);
  run.export_to(model, run.hub_files());
  std::array peak{peak_resident_bytes()};
  run.world.max(peak);
  run.console.say(fmt::format("done in {}, with at most {} resident on a rank; the model is in {}",
                              format_duration(seconds_since(start)), format_bytes(peak[0]), model));
  if (run.config.lora.r)
    run.console.say("that model is merged, and the adapter alone is in " + run.config.output.dir + "/" +
                    kAdapterFolder);
  for (const auto& note : {evaluator.best_model(), run.job.model->export_note(run.config)}) {
    if (note) run.console.say(*note);
  }
  return Outcome::done;
}

}  // namespace

Outcome train(const Job& job, const std::optional<RunRecord>& earlier, const World& world, bool overwrite) {
  if (job.config.lora.r && !job.config.model.init_from)
    throw InputError(job.config.quote("lora.r") + ", which would freeze random weights. Give model.init_from");
  Run run(job, earlier, world, overwrite);
  Outcome outcome{};
  World::guard([&] { outcome = train(run); });
  return outcome;
}

}  // namespace vit
