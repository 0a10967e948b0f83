// From the arguments to a config and a job. All ranks call these functions, and throw together.
#pragma once

#include "apps/command.hpp"
#include "lib/engine/job.hpp"
#include "lib/models/load_config.hpp"

namespace vit {

Config read_config(const ConfigArguments& arguments, const World& world);

// For a command that does not open the data, although the model's size may follow from it.
Config read_sized_config(const ConfigArguments& arguments, const World& world);

// For a command that uses a trained model, which `folder` may name.
Config read_trained_config(const ConfigArguments& arguments, const std::optional<std::string>& folder,
                           const World& world, RunData use = RunData::used);

// It settles `tp_mode: auto`. The data is not opened.
Job agree_on_job(Config config, std::optional<int> ranks, const World& world, Use use = Use::training);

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
