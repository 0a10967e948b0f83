#include <fmt/format.h>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "apps/jobs.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"
#include "lib/data/images/image_files.hpp"
#include "lib/data/images/task.hpp"
#include "lib/engine/evaluation.hpp"
#include "lib/engine/launch.hpp"

namespace vit {
namespace {

using Json = nlohmann::ordered_json;

struct Guess {
  Index label;
  double probability;
};

// Of equal logits the first label wins, as it does in the loss.
std::vector<Guess> best_guesses(std::span<const float> logits, Index count) {
  std::vector<Index> labels(logits.size());
  std::iota(labels.begin(), labels.end(), 0);
  count = std::min(count, std::ssize(labels));
  std::partial_sort(labels.begin(), labels.begin() + count, labels.end(),
                    [&](Index a, Index b) { return std::pair(-logits[a], a) < std::pair(-logits[b], b); });
  const double most = logits[labels[0]];
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - most);
  std::vector<Guess> guesses(count);
  for (Index i = 0; i < count; ++i) guesses[i] = {labels[i], std::exp(logits[labels[i]] - most) / sum};
  return guesses;
}

std::string guesses_as_text(const std::string& file, const std::vector<Guess>& guesses,
                            const std::vector<std::string>& names) {
  std::string text = printable(file) + "\n";
  for (const auto& [label, probability] : guesses)
    text += fmt::format("  {:6.2f}%  {}\n", 100 * probability, printable(names[label]));
  return text;
}

std::string guesses_as_json(const std::string& file, const std::vector<Guess>& guesses,
                            const std::vector<std::string>& names, std::span<const float> logits) {
  Json json{{"image", file}, {"label", names[guesses[0].label]}, {"index", guesses[0].label}};
  for (const auto& [label, probability] : guesses)
    json["top"].push_back({{"label", names[label]}, {"index", label}, {"score", probability}});
  json["logits"] = std::vector(logits.begin(), logits.end());
  return json_line(json);
}

class GuessList final : public Scorer {
 public:
  GuessList(const std::vector<std::string>& files, std::vector<std::string> names, Index top, bool json)
      : files_(files), names_(std::move(names)), top_(top), json_(json) {}

  void add(Index image, std::span<const float> logits) override {
    const std::vector<Guess> guesses = best_guesses(logits, top_);
    if (json_ && image > 0) text_ += ",\n";
    text_ += json_ ? guesses_as_json(files_[image], guesses, names_, logits)
                   : guesses_as_text(files_[image], guesses, names_);
  }

  const std::string& text() const { return text_; }

 private:
  const std::vector<std::string>& files_;
  std::vector<std::string> names_;
  Index top_;
  bool json_;
  std::string text_;
};

class PredictCommand final : public Command {
 public:
  About about() const override {
    return {.name = "predict", .summary = "Label JPEG and PNG images with a trained model", .uses_ranks = true};
  }

  void declare(Options& options) override {
    model_.declare(options);
    options.files("IMAGE", files_, "The files");
    options.count("--top", top_, "How many labels for each image; by default 5", kLargestCount);
  }

  int run(const ConfigArguments& arguments, const World& world) const override {
    Config config = read_trained_config(arguments, model_.folder, world);
    config.train.batch_size = std::min(config.train.batch_size, std::ssize(files_));
    Job job = agree_on_job(config, world.size(), world, Use::evaluation);
    if (&job.task() != &image_classification())
      throw InputError(config.quote("model.type") +
                       ", but predict labels images; transformers generates text from the model's folder");
    job.data = image_data(unlabelled_images(files_, job.config, world));
    Launch launch(job, world, world.connector());
    launch.check_data();
    launch.warn();

    GuessList guesses(files_, all_label_names(config), top_.value_or(5), model_.json);
    Loader loader = launch.loader(Use::evaluation);
    World::guard([&] { require_finite_logits(evaluate(job, world, launch.worker(), loader, guesses), config); });
    answer(world, model_.json ? fmt::format("{{\"model\":{},\"predictions\":[\n{}\n]}}\n",
                                            json_line(config.model.init_from.value_or("")), guesses.text())
                              : guesses.text());
    return 0;
  }

 private:
  ModelArguments model_;
  std::vector<std::string> files_;
  std::optional<int> top_;
};

}  // namespace

std::unique_ptr<Command> predict_command() { return std::make_unique<PredictCommand>(); }

}  // namespace vit
