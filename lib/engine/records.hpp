// What a step and an evaluation report, to the console and to metrics.jsonl.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "lib/data/task.hpp"

namespace vit {

// How evenly a step's tokens have chosen the experts.
struct ExpertBalance {
  struct Load {
    Index layer;
    double least;  // of an expert, over the mean
    double most;
  };

  double loss = 0;
  std::vector<Load> loads;
};

// What a model writes after a prompt.
struct WrittenSample {
  std::string prompt;
  std::string text;
  Tokens tokens;  // of the text
};

struct StepRecord {
  Index step;
  Index epoch;
  double loss;
  double grad_norm;
  double lr;
  Index targets;
  double seconds;
  std::optional<double> loss_scale;          // in fp16
  Index comm_bytes;                          // the most that one rank sent
  std::map<std::string, Index> group_bytes;  // the most that one rank sent in each group
  ExpertBalance balance;
};

struct EvalRecord {
  EvalRecord(const Task& task, DataSplit scored, const Totals& totals, const Scorer& scorer)
      : split(scored == DataSplit::val    ? "val"
              : scored == DataSplit::test ? "test"
                                          : "train"),
        loss(totals.loss / totals.targets),
        correct(static_cast<Index>(totals.correct)),
        total(static_cast<Index>(totals.targets)),
        figures(task.figures(loss)),
        scores(scorer.scores()) {}

  double accuracy() const { return static_cast<double>(correct) / static_cast<double>(total); }

  std::string text() const;
  void add_fields(nlohmann::ordered_json& json) const;

  const char* split;
  double loss;
  Index correct;
  Index total;
  Task::Figures figures;
  Scorer::Scores scores;
  std::vector<WrittenSample> samples;
};

// Such as "loss 1.8000  perplexity 6.05".
std::string loss_text(double loss, const Task::Figures& figures);

}  // namespace vit
