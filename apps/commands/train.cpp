#include <csignal>

#include "apps/jobs.hpp"
#include "lib/base/file.hpp"
#include "lib/engine/train.hpp"
#include "lib/models/migration.hpp"
#include "lib/platform/launcher.hpp"
#include "lib/platform/signals.hpp"

namespace vit {
namespace {

class TrainCommand final : public Command {
 public:
  About about() const override {
    return {.name = "train",
            .summary = "Train, or continue the run in output.dir; this is the default",
            .uses_ranks = true,
            .saves = true};
  }

  void declare(Options& options) override {
    options.flag("--profile", profile_, "Show where a training step's time goes, and write a trace for Perfetto");
    options.flag("--overwrite", overwrite_, "Remove the run that output.dir holds, and start a new one");
    options.flag("--change-lr", changes_lr_, "Let a resumed run take another optimizer.lr or schedule");
  }

  int run(const ConfigArguments& arguments, const World& world) const override {
    std::signal(SIGPIPE, SIG_IGN);  // a run outlives the reader of its output
    Config given = read_given_config(arguments, world);
    given.profile = profile_;
    if (given.checkpoint.keep == 0) release_stop_signals();
    // A requeued job has the same arguments, and must not remove its own work.
    const bool overwrites = overwrite_ && !is_requeued();
    const std::optional<StoredRun> run = overwrites ? std::nullopt : find_run(given, world);
    const Outcome outcome =
        run ? continue_run(given, *run, world)
            : train(training_job(read_config(given, world), world), std::nullopt, world, overwrites);
    // srun may kill the last ranks as they leave, and then hides the exit status from a batch script.
    const char* sign = std::getenv("VIT_TRAIN_SAVED_FILE");
    world.run_or_fail_on_all_ranks([&] {
      if (sign != nullptr && world.rank() == 0 && outcome == Outcome::stopped_with_new_steps) File::create(sign);
    });
    return outcome == Outcome::done ? 0 : 3;
  }

 private:
  Outcome continue_run(const Config& given, const StoredRun& run, const World& world) const {
    const DataRequest request{Phase::training, {run.folder, run.record.classes}, true, run.record.skipped};
    Job job = training_job(continue_config(given, run.record, changes_lr_, world), world, request);
    if (job.config.lora.r) job.source = {job.config.model.init_from.value_or("")};  // which its checkpoints leave out
    require_data_of_older_run(run, job, world);
    return train(job, run.record, world, false);
  }

  bool profile_ = false;
  bool overwrite_ = false;
  bool changes_lr_ = false;
};

}  // namespace

std::unique_ptr<Command> train_command() { return std::make_unique<TrainCommand>(); }

}  // namespace vit
