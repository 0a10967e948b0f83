// Writes a model folder as Hugging Face has them: config.json, preprocessor_config.json and model.safetensors.
#pragma once

#include <string>

#include "lib/comm/world.hpp"
#include "lib/config/config.hpp"
#include "lib/parallel/context.hpp"

namespace vit {

// All ranks call this. Rank 0 writes the shards as they arrive, one at a time, so no other needs to reach the folder.
// The model appears whole or not at all, and replaces that of an earlier step in the same way.
void export_model(const std::string& folder, const Config& config, Index step, Context& context, const World& world);

// The step that export_model was given, or 0 if the folder has no such model, or one with a file that is missing or cut
// short. Throws IoError if it cannot tell.
Index exported_step(const std::string& folder);

// Removes the files that export_model writes, and the folder if nothing else is in it.
void remove_model(const std::string& folder);

}  // namespace vit
