#include <fmt/format.h>

#include <filesystem>

#include "apps/jobs.hpp"
#include "lib/base/text.hpp"
#include "lib/checkpoint/directory.hpp"
#include "lib/engine/launch.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

class ExportCommand final : public Command {
 public:
  About about() const override {
    return {.name = "export", .summary = "Write a checkpoint's model as a Hugging Face folder", .uses_ranks = true};
  }

  void declare(Options& options) override {
    options.path("--model", "FOLDER", folder_,
                 "A run's, a checkpoint's, a model's or an adapter's folder; by default output.dir");
    options.text("--output", output_, "The new folder");
  }

  int run(const ConfigArguments& arguments, const World& world) const override {
    TrainedModel trained = read_trained_model(arguments, folder_, world);
    trained.config.precision = Precision::fp32;  // nothing is computed
    std::optional<std::string>& tokenizer = trained.config.data.tokenizer;
    if (trained.run && tokenizer == trained.run->config.data.tokenizer) tokenizer.reset();  // the model has its copy
    const Job job = evaluation_job(trained, nullptr, world);
    const std::string& source = job.source.folder;
    const fs::path output = (fs::path(output_) / "").parent_path();
    HubFiles files;
    Index step = 0;
    world.run_or_fail_on_all_ranks([&] {
      if (world.rank() != 0) return;
      if ((fs::exists(output) && (!fs::is_directory(output) || !fs::is_empty(output))) ||
          fs::exists(output.string() + ".partial"))
        throw InputError(
            fmt::format("--output is {0}, but that or {0}.partial exists already; name a new folder", output.string()));
      files = job.model->hub_files(job.config, job.source, {.classes = job.source.classes});
      step = is_checkpoint(source) ? read_manifest(source).progress.step : inspect_export(source).step;
    });
    Launch launch(job, world, world.connector());
    launch.warn();
    World::guard([&] {
      export_model(output, files, step, job.config.output, job.parameters(), launch.worker().context(),
                   launch.first_weights(), world);
    });
    answer(world, escape_line(fmt::format("the {} is in {}",
                                          job.source.adapter ? "merged model" : fmt::format("model of step {}", step),
                                          output.string())) +
                      "\n");
    return 0;
  }

 private:
  std::optional<std::string> folder_;
  std::string output_;
};

}  // namespace

std::unique_ptr<Command> export_command() { return std::make_unique<ExportCommand>(); }

}  // namespace vit
