// From the arguments to a config and a job. All ranks call these functions, and throw together.
#pragma once

#include "apps/command.hpp"
#include "lib/models/trained_model.hpp"

namespace vit {

// What the user has given, and nothing else.
Config read_given_config(const ConfigArguments& arguments, const World& world);

// Of a new run on these ranks.
Config read_config(const Config& given, const World& world);

// For a command that predicts a run on the planner's machine. It does not open the data, although the model's size may
// follow from it.
Config read_planned_config(const ConfigArguments& arguments, const World& world);

// For a command that uses a trained model, which `folder` may name.
TrainedModel read_trained_model(const ConfigArguments& arguments, const std::optional<std::string>& folder,
                                const World& world);

// It settles `tp_mode: auto`. The config does not change after that.
Job agree_on_job(Config config, std::optional<int> ranks, const World& world, Phase phase = Phase::training);

// The same on these ranks, for a trained model.
Job evaluation_job(const TrainedModel& trained, std::shared_ptr<const Data> data, const World& world);

// The same for training, once the data is open. Without a request, it is that of a new run.
Job training_job(const Config& config, const World& world, const std::optional<DataRequest>& request = {});

// For the commands that have no Launch to do it.
void print_warnings(const Config& config);

// What `eval` and `predict` have in common.
struct ModelArguments {
  void declare(Options& options);

  std::optional<std::string> folder;
  bool json = false;
};

// Throws RunError unless the loss is finite.
void require_finite_logits(const Totals& totals, const Config& config);

}  // namespace vit
