#include "lib/data/images/confusion.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "lib/base/file.hpp"
#include "lib/base/json.hpp"
#include "lib/base/table.hpp"
#include "lib/base/text.hpp"
#include "lib/base/units.hpp"
#include "lib/config/run_files.hpp"

namespace vit {
namespace {

// The number of images for each pair of a true and a predicted label that occurs.
using Confusion = std::map<std::pair<Index, Index>, Index>;

struct ClassScore {
  Index total = 0;
  Index correct = 0;
  Index mistake = 0;   // the commonest wrong answer
  Index mistaken = 0;  // how often that answer was given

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

class ConfusionMatrix final : public Scorer {
 public:
  ConfusionMatrix(const Dataset& truth, std::vector<std::string> names) : truth_(truth), names_(std::move(names)) {}

  void add(Index image, std::span<const float> logits) override {
    ++counts_[{truth_.label(image), std::max_element(logits.begin(), logits.end()) - logits.begin()}];
    const Index truth = truth_.label(image);
    Index ahead = 0;  // of equal logits the first label wins, as it does in the loss
    for (Index label = 0; label < std::ssize(logits); ++label)
      ahead += logits[label] > logits[truth] || (logits[label] == logits[truth] && label < truth) ? 1 : 0;
    in_top5_ += ahead < 5 ? 1 : 0;
  }

  // As in scikit-learn, balanced accuracy is a mean over the classes that have images, and macro F1 over those that
  // have images or are predicted.
  Scores scores() const override {
    std::map<Index, double> mentions;  // of each class, as the truth and as the prediction
    double images = 0;
    for (const auto& [labels, count] : counts_) {
      for (double* sum : {&mentions[labels.first], &mentions[labels.second], &images})
        *sum += static_cast<double>(count);
    }
    if (counts_.empty()) return {};
    const std::map<Index, ClassScore> classes = by_class(counts_);
    double recalls = 0;
    double f1s = 0;
    for (const auto& [label, own] : classes) {
      recalls += own.accuracy();
      f1s += 2 * static_cast<double>(own.correct) / mentions[label];
    }
    return {{"top5_accuracy", static_cast<double>(in_top5_) / images},
            {"balanced_accuracy", recalls / static_cast<double>(classes.size())},
            {"macro_f1", f1s / static_cast<double>(mentions.size())}};
  }

  void save(const std::string& run_folder, Index step) const override {
    nlohmann::ordered_json json{{"step", step}, {"labels", names_}};
    add_cells(json);
    replace_text(run_folder + "/" + kConfusionFile, json_line(json) + "\n");
  }

  std::string table() const override {
    Table table({"class", "images", "correct", "accuracy", "most often mistaken for"});
    for (const auto& [label, own] : by_class(counts_)) {
      table.add({printable(names_[label]), format_count(own.total), format_count(own.correct),
                 fmt::format("{:.2f}%", 100 * own.accuracy()),
                 own.mistaken > 0 ? fmt::format("{} ({})", printable(names_[own.mistake]), own.mistaken) : ""});
    }
    return "\n" + table.text();
  }

  void add_fields(nlohmann::ordered_json& json) const override {
    for (const auto& [label, own] : by_class(counts_)) {
      json["classes"].push_back({{"index", label},
                                 {"label", names_[label]},
                                 {"correct", own.correct},
                                 {"total", own.total},
                                 {"accuracy", own.accuracy()}});
    }
    add_cells(json);
  }

 private:
  void add_cells(nlohmann::ordered_json& json) const {
    for (const auto& [labels, count] : counts_) json["cells"].push_back({labels.first, labels.second, count});
  }

  const Dataset& truth_;
  std::vector<std::string> names_;
  Confusion counts_;
  Index in_top5_ = 0;
};

}  // namespace

std::unique_ptr<Scorer> make_confusion_matrix(const Dataset& truth, std::vector<std::string> label_names) {
  return std::make_unique<ConfusionMatrix>(truth, std::move(label_names));
}

}  // namespace vit
