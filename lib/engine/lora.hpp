// What the `lora` section means for a model's parameters, and the folder that PEFT loads.
#pragma once

#include "lib/engine/job.hpp"
#include "lib/engine/run_record.hpp"

namespace vit {

// Modules are named as Hugging Face's files name them, or as transformers does in memory.
AdapterRule adapter_rule(const Model& model, const Config& config);
bool trains_whole(const ParameterSpec& spec, const Model& model, const Config& config);

// Throws InputError if a name in the config matches no module that can be used so.
void require_lora_modules(const Model& model, const Config& config);

// A shard of a frozen weight, with this rank's present adapters added to it.
std::vector<float> with_adapters(std::vector<float> shard, const Parameter& weight, const Parameters& all,
                                 const LoraConfig& lora);

// All ranks call this. `files` are the model's, and `record` is the run's.
void export_peft_folder(const std::string& folder, HubFiles files, const RunRecord& record, const Job& job,
                        const Context& context, const World& world);

}  // namespace vit
