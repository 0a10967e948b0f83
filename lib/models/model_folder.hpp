// Where a trained model lies, and what its folder says about the config.
#pragma once

#include <optional>

#include "lib/config/config.hpp"

namespace vit {

// The folder itself if it is a model's or a checkpoint's. For a run's, its exported model, or else its newest
// checkpoint.
std::optional<std::string> find_model(const std::string& folder);

// As that, but it throws InputError, with advice, if there is none.
std::string require_model(const std::string& folder);

// The folder of the run that has written this model or checkpoint, if it still lies in it.
std::optional<std::string> run_of(const std::string& model);

// Sets the keys that are still open, `model.type` first.
void follow_model_folder(Config& config, const std::string& folder);

}  // namespace vit
