// A config as the commands use it: what the user gave, then what a model's folder says, then the family's defaults.
#pragma once

#include "lib/config/config.hpp"

namespace vit {

// `model.init_from` may be a model's folder, a checkpoint's or a run's. It becomes the folder that has the weights.
Config load_config(const std::optional<std::string>& file, const std::vector<std::string>& overrides);
Config load_config(Config given);

// The last part of that, which reads no folder.
void complete_config(Config& config);

}  // namespace vit
