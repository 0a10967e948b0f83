// Writes a model folder as Hugging Face has them: config.json, model.safetensors, and the files that prepare its
// inputs.
#pragma once

#include <map>

#include "lib/comm/world.hpp"
#include "lib/parallel/context.hpp"

namespace vit {

using HubFiles = std::map<std::string, std::string>;  // each file's name and text

// All ranks call this. Rank 0 writes the shards as they arrive, one at a time, so no other needs to reach the folder.
// The model appears whole or not at all, and replaces that of an earlier step in the same way. `files` has config.json,
// which gets the step added to it, and may have any of the files that `remove_model` knows.
void export_model(const std::string& folder, const HubFiles& files, Index step, const StageParameters& stages,
                  Context& context, const World& world);

// The step that export_model was given, or 0 if the folder has no such model, or one in which the weights or one of
// `files` is missing or cut short. Throws IoError if it cannot tell.
Index exported_step(const std::string& folder, const HubFiles& files);

// Removes the files that export_model may write, and the folder if nothing else is in it.
void remove_model(const std::string& folder);

}  // namespace vit
