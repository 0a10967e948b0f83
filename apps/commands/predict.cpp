#include <fmt/format.h>

#include <filesystem>

#include "apps/jobs.hpp"
#include "apps/predictions.hpp"
#include "lib/base/file.hpp"
#include "lib/base/units.hpp"
#include "lib/comm/values.hpp"
#include "lib/data/images/folder_files.hpp"
#include "lib/data/images/image_files.hpp"
#include "lib/data/images/task.hpp"
#include "lib/engine/evaluation.hpp"
#include "lib/engine/launch.hpp"
#include "lib/models/registry.hpp"
#include "lib/models/vision/pretrained.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

// A folder stands for the images in it, at any depth.
std::vector<std::string> list_files(const std::vector<std::string>& paths) {
  std::vector<std::string> files;
  for (const std::string& path : paths) {
    std::error_code unreadable;
    if (!fs::is_directory(path, unreadable)) {
      files.push_back(path);
      continue;
    }
    const std::vector<std::string> images = list_folder(path).images;
    if (images.empty()) throw InputError(path + ": there is no image in this folder");
    for (const std::string& image : images) files.push_back(fs::path(path) / image);
  }
  return files;
}

// Before any work, and so that a slip such as `--csv a.jpg b.jpg` costs no picture.
void require_writable(const char* flag, const std::optional<std::string>& path, const char* ending) {
  if (!path) return;
  if (!fs::is_directory(fs::absolute(*path).parent_path()))
    throw InputError(fmt::format("{} is {}, whose folder does not exist", flag, *path));
  if (fs::exists(*path) && (fs::path(*path).extension() != ending || !fs::is_regular_file(*path)))
    throw InputError(
        fmt::format("{} is {}, which exists and is not a {} file, so it is not replaced", flag, *path, ending));
}

class PredictCommand final : public Command {
 public:
  About about() const override {
    return {.name = "predict", .summary = "Label images with a trained model", .uses_ranks = true};
  }

  void declare(Options& options) override {
    model_.declare(options);
    options.files("IMAGE", paths_, "Files, and folders of them");
    options.count("--top", top_, "How many labels for each image; by default 5", kLargestCount);
    options.path("--csv", "FILE", csv_, "Write the labels to this file, in place of printing them");
    options.path("--embeddings", "FILE", embeddings_, "Write each image's vector to this .npy file");
  }

  int run(const ConfigArguments& arguments, const World& world) const override {
    TrainedModel trained = read_trained_model(arguments, model_.folder, world);
    Config& config = trained.config;
    if (&model_of(config).task() != &image_classification())
      throw InputError(config.quote("model.type") +
                       ", but predict labels images; transformers generates text from the model's folder");
    const std::string model = config.model.init_from.value_or("");
    std::vector<std::string> names = all_label_names(trained.model.classes, config);
    world.run_or_fail_on_all_ranks([&] {
      if (world.rank() != 0) return;
      require_writable("--csv", csv_, ".csv");
      require_writable("--embeddings", embeddings_, ".npy");
      if (!has_classifier(trained.model)) names.clear();
    });

    std::vector<std::string> files = made_on_rank_0(world, [&] { return list_files(paths_); });
    const Index broken = leave_out_broken(files, config, world);
    const bool may_skip = std::exchange(config.data.skip_broken_images, false);  // no other image may stand in for one
    config.embeddings = embeddings_.has_value();
    config.train.batch_size = std::min(config.train.batch_size, std::ssize(files));
    const Job job = evaluation_job(trained, image_data(unlabelled_images(files, config, world)), world);
    Launch launch(job, world, world.connector());
    launch.warn();

    Predictions predictions(files, names, top_.value_or(5), has_sigmoid_scores(config), model_.json);
    Loader loader = launch.loader(Phase::evaluation);
    World::guard([&] { require_finite_logits(evaluate(job, world, launch.worker(), loader, predictions), config); });
    answer(world, [&](std::ostream& out) {
      if (csv_) replace_text(*csv_, predictions.csv());
      if (embeddings_) replace_text(*embeddings_, predictions.npy(config.model.hidden_size));
      if (model_.json || !csv_) out << (model_.json ? predictions.json(model) : predictions.text());
    });
    if (broken == 0 || may_skip) return 0;
    throw InputError(fmt::format("{} could not be read, and the other {} labelled", counted(broken, "file"),
                                 files.size() == 1 ? "was" : "files were"));
  }

 private:
  static Index leave_out_broken(std::vector<std::string>& files, Config& config, const World& world) {
    const std::map<Index, std::string> faults = find_broken_images(files, config, world);
    if (files.size() == 1 && !faults.empty()) throw InputError(faults.begin()->second);
    std::vector<std::string> whole;
    for (Index i = 0; i < std::ssize(files); ++i)
      faults.contains(i) ? config.warnings.push_back(faults.at(i)) : whole.push_back(files[i]);
    files = whole;
    if (!files.empty()) return std::ssize(faults);
    if (world.rank() == 0) print_warnings(config);
    throw InputError("none of the files could be read");
  }

  ModelArguments model_;
  std::vector<std::string> paths_;
  std::optional<int> top_;
  std::optional<std::string> csv_;
  std::optional<std::string> embeddings_;
};

}  // namespace

std::unique_ptr<Command> predict_command() { return std::make_unique<PredictCommand>(); }

}  // namespace vit
