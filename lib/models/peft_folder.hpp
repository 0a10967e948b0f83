// Reads the config of a LoRA adapter from the folder that PEFT saves.
#pragma once

#include "lib/config/config.hpp"

namespace vit {

bool is_adapter_folder(const std::string& folder);  // and not a model's

// The folder of its base model. Throws InputError, with advice, if the adapter names none that exists.
std::string base_of_adapter(const std::string& folder);

// Sets the keys that are still open: those of `lora`, and those of `model` that its whole modules decide. Throws
// InputError for a kind of adapter that is not computed here.
void read_config_of_adapter(Config& config, const std::string& folder);

}  // namespace vit
