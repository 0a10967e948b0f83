#include <csignal>

#include "apps/jobs.hpp"
#include "lib/engine/resume.hpp"
#include "lib/engine/train.hpp"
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
  }

  int run(const ConfigArguments& arguments, const World& world) const override {
    std::signal(SIGPIPE, SIG_IGN);  // a run outlives the reader of its output
    Config config = read_config(arguments, world);
    config.profile = profile_;
    // A requeued job has the same arguments, and must not remove its own work.
    const bool overwrites = overwrite_ && !is_requeued();
    if (!overwrites) follow_earlier_run(config, world);
    if (config.checkpoint.keep == 0) release_stop_signals();
    Job job = agree_on_job(config, world.size(), world);
    open_data(job, world);
    return train(job, world, overwrites) == Outcome::stopped ? 3 : 0;
  }

 private:
  bool profile_ = false;
  bool overwrite_ = false;
};

}  // namespace

std::unique_ptr<Command> train_command() { return std::make_unique<TrainCommand>(); }

}  // namespace vit
