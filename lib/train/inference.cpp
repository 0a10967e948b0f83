#include "lib/train/inference.hpp"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "lib/config/model_folder.hpp"
#include "lib/data/image_files.hpp"
#include "lib/io/error.hpp"
#include "lib/io/json.hpp"
#include "lib/io/table.hpp"
#include "lib/io/text.hpp"
#include "lib/io/units.hpp"
#include "lib/train/evaluation.hpp"
#include "lib/train/launch.hpp"

namespace vit {
namespace {

using Json = nlohmann::ordered_json;

void require_finite_logits(const Totals& totals, const Config& config) {
  if (std::isfinite(totals.loss)) return;
  throw RunError(fmt::format("the model in {} gives logits that are not finite, and {}",
                             config.model.init_from.value_or(""), config.quote("precision")));
}

// ---- eval

struct ClassScore {
  Index total = 0;
  Index correct = 0;
  Index mistake = 0;   // the commonest wrong answer,
  Index mistaken = 0;  // and how often it was given

  double accuracy() const { return static_cast<double>(correct) / static_cast<double>(total); }
};

// Of the classes that have images.
std::map<Index, ClassScore> by_class(const Confusion& confusion) {
  std::map<Index, ClassScore> classes;
  for (const auto& [labels, count] : confusion) {
    ClassScore& own = classes[labels.first];
    own.total += count;
    if (labels.first == labels.second) {
      own.correct = count;
    } else if (count > own.mistaken) {
      own.mistake = labels.second;
      own.mistaken = count;
    }
  }
  return classes;
}

std::string score_as_table(const Score& result, const std::vector<std::string>& names) {
  Table table({"class", "images", "correct", "accuracy", "most often mistaken for"});
  for (const auto& [label, own] : by_class(result.confusion)) {
    table.add({printable(names[label]), format_count(own.total), format_count(own.correct),
               fmt::format("{:.2f}%", 100 * own.accuracy()),
               own.mistaken > 0 ? fmt::format("{} ({})", printable(names[own.mistake]), own.mistaken) : ""});
  }
  const Totals& totals = result.totals;
  return fmt::format("\n{}\ntest loss {:.4f}  accuracy {:.2f}% ({} of {})\n", table.text(),
                     totals.loss / totals.samples, 100 * totals.correct / totals.samples,
                     format_count(static_cast<Index>(totals.correct)),
                     format_count(static_cast<Index>(totals.samples)));
}

std::string score_as_json(const Score& result, const std::vector<std::string>& names, const std::string& model) {
  const Totals& totals = result.totals;
  Json json{{"model", model},
            {"loss", totals.loss / totals.samples},
            {"correct", static_cast<Index>(totals.correct)},
            {"total", static_cast<Index>(totals.samples)},
            {"accuracy", totals.correct / totals.samples}};
  for (const auto& [label, own] : by_class(result.confusion)) {
    json["classes"].push_back({{"index", label},
                               {"label", names[label]},
                               {"correct", own.correct},
                               {"total", own.total},
                               {"accuracy", own.accuracy()}});
  }
  for (const auto& [labels, count] : result.confusion) json["cells"].push_back({labels.first, labels.second, count});
  return json_line(json) + "\n";
}

// ---- predict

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

}  // namespace

std::string eval(Job job, const World& world, bool json) {
  Config& config = job.config;
  job.data = open_test_data(config, world);
  Launch launch(job, world, world.connector(), 0, {.other_head = OtherHead::refuse});
  launch.check_images();
  const Data& data = launch.data();
  if (config.label_names.empty()) config.label_names = data.label_names;
  if (!data.label_names.empty() && data.label_names != config.label_names) {
    config.warnings.push_back(
        fmt::format("the model has no labels named as all the classes of {}, so they are matched by their numbers",
                    config.data.path));
  }
  launch.warn();
  if (!json) {
    launch.introduce_model();
    launch.console().say(fmt::format("data     {}: {}",
                                     config.data.source == DataSource::files ? config.data.path : "generated",
                                     counted(data.test->size(), "test image")));
  }

  Loader loader = launch.loader(Loader::Use::evaluation);
  Score result;
  World::guard([&] { result = score(job, world, launch.worker(), loader, *data.test); });
  require_finite_logits(result.totals, config);
  const std::vector<std::string> names = all_label_names(config);
  return json ? score_as_json(result, names, config.model.init_from.value_or("")) : score_as_table(result, names);
}

std::string predict(const Job& job, const World& world, const std::vector<std::string>& files, Index top, bool json) {
  Config config = job.config;
  config.train.batch_size = std::min(config.train.batch_size, std::ssize(files));
  Job own(config, world.size());
  own.data = unlabelled_images(files, config, world);
  Launch launch(own, world, world.connector(), 0, {.other_head = OtherHead::refuse});
  launch.check_images();
  launch.warn();

  const std::vector<std::string> names = all_label_names(config);
  std::string text;
  const auto add = [&](Index image, std::span<const float> logits) {
    const std::vector<Guess> guesses = best_guesses(logits, top);
    if (json && image > 0) text += ",\n";
    text +=
        json ? guesses_as_json(files[image], guesses, names, logits) : guesses_as_text(files[image], guesses, names);
  };
  Loader loader = launch.loader(Loader::Use::evaluation);
  World::guard([&] { require_finite_logits(evaluate_logits(own, world, launch.worker(), loader, add), config); });
  if (!json) return text;
  return fmt::format("{{\"model\":{},\"predictions\":[\n{}\n]}}\n", json_line(config.model.init_from.value_or("")),
                     text);
}

}  // namespace vit
