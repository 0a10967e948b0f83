// Writes a model folder as Hugging Face has them: config.json, model.safetensors, and the files that prepare its
// inputs.
#pragma once

#include <map>

#include "lib/comm/world.hpp"
#include "lib/config/config.hpp"
#include "lib/parallel/context.hpp"

namespace vit {

using HubFiles = std::map<std::string, std::string>;  // each file's name and text

// All ranks call this. Rank 0 writes the shards as they arrive, one at a time, so no other needs to reach the folder.
// The folder is replaced in one move, and keeps the files that are not a model's. `files` has config.json, which gets
// the step added to it.
void export_model(const std::string& folder, HubFiles files, Index step, const OutputConfig& output,
                  const StageParameters& stages, const Context& context, const ReadShard& read, const World& world);

// The names under which a folder has one of a parameter's tensors. It may have it twice, or not at all.
using StoredNames = std::function<std::vector<std::string>(const ParameterSpec&, const std::string& tensor)>;

// Likewise for PEFT's folder, with the parameters' present values.
void export_adapter(const std::string& folder, const HubFiles& files, const StoredNames& names,
                    const StageParameters& stages, const Context& context, const World& world);

// Completes a replacement that was cut short, on a file system that cannot swap two folders.
void finish_export(const std::string& folder);

struct Exported {
  Index step = 0;           // that export_model was given, or 0 if the folder has no such model, or a damaged one
  bool is_rounded = false;  // to 16 bits
};

// A model is damaged if its weights or one of `files` is missing or cut short. Throws IoError if it cannot tell.
Exported inspect_export(const std::string& folder, const HubFiles& files = {});

bool is_of_a_model(const std::string& name);  // whether export_model may write a file or a folder of this name

// Removes the files that export_model may write, and the folder if nothing else is in it.
void remove_model(const std::string& folder);

}  // namespace vit
