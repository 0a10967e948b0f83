// Reads the config of a LoRA adapter from the folder that PEFT saves.
#pragma once

#include "lib/engine/run_record.hpp"

namespace vit {

bool is_adapter_folder(const std::string& folder);  // and not a model's

// The folder of its base model. Throws InputError, with advice, if the adapter names none that exists.
std::string base_of_adapter(const std::string& folder);

// What a run has written beside its adapter: its model's keys, its classes and the fingerprint of its base.
std::optional<RunRecord> read_record_of_adapter(const std::string& folder);

// Sets the keys that are still open: those of `lora`, and those of the model that the folder knows. Throws
// InputError for a kind of adapter that is not computed here.
void read_config_of_adapter(Config& config, const std::string& folder);

}  // namespace vit
