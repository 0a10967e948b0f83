// A config as the commands use it: what the user gave, then what a model's folder says, then the family's defaults.
#pragma once

#include "lib/config/config.hpp"

namespace vit {

// `model.init_from` may be a model's folder, a checkpoint's or a run's.
Config load_config(const std::optional<std::string>& file, const std::vector<std::string>& overrides);

enum class RunData : std::uint8_t { used, unused };

// For a command that uses a trained model. The model is that of `folder`, or else `output.dir`'s, or else
// `model.init_from`'s. Each may be a checkpoint's or a run's too. It becomes `model.init_from`, and keeps its head.
// Keys that are not given follow it, and the run's data if the command uses that.
Config load_trained_config(const std::optional<std::string>& file, const std::vector<std::string>& overrides,
                           const std::optional<std::string>& folder, RunData use = RunData::used);

}  // namespace vit
