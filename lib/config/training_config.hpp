// The `train`, `optimizer`, `schedule` and `checkpoint` sections of the config.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/range.hpp"

namespace vit {

enum class OptimizerKind : std::uint8_t { adamw, sgd, muon };
enum class LrCurve : std::uint8_t { constant, multistep, cosine, linear };

struct ClassWeights {
  bool balanced = false;
  std::vector<double> listed;  // by label
};

struct TrainConfig {
  Index batch_size = 100;
  Index epochs = 10;
  std::optional<Index> steps;
  std::optional<Index> max_steps;
  std::optional<Index> eval_every_steps;
  Index eval_every_epochs = 1;
  std::optional<std::string> metric_for_best_model;
  std::optional<Index> early_stopping_patience;
  std::optional<ClassWeights> class_weights;
  std::optional<double> grad_clip;
  double label_smoothing = 0;
  std::optional<double> weight_average;
  Index sample_prompts = 0;
  Index sample_tokens = 64;

  // The run's length, which `max_steps` may cut short.
  Index planned_steps(Index steps_per_epoch) const { return steps.value_or(epochs * steps_per_epoch); }

  Index steps_between_evaluations(Index steps_per_epoch) const {
    return eval_every_steps.value_or(eval_every_epochs * steps_per_epoch);
  }
};

struct OptimizerConfig {
  OptimizerKind name = OptimizerKind::adamw;
  double lr = 1e-3;
  std::vector<double> betas{0.9, 0.999};
  double eps = 1e-8;
  double momentum = 0;
  bool muon_convolutions = false;
  double weight_decay = 0;
  std::optional<double> layer_decay;
  std::optional<double> head_lr;
};

struct ScheduleConfig {
  LrCurve name = LrCurve::multistep;
  std::vector<Index> milestones{30, 60, 90};
  double gamma = 0.1;
  double warmup_epochs = 0;
  std::optional<Index> warmup_steps;
  std::optional<Index> decay_steps;
  double min_lr = 0;
};

struct CheckpointConfig {
  std::optional<Index> every_steps;
  Index every_epochs = 1;
  std::optional<double> every_minutes = 10;
  Index keep = 2;
  Index buffer_mib = 1024;
};

}  // namespace vit
