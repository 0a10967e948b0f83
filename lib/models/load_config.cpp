#include "lib/models/load_config.hpp"

#include <filesystem>

#include "lib/engine/lora.hpp"
#include "lib/models/model_folder.hpp"
#include "lib/models/peft_folder.hpp"
#include "lib/models/registry.hpp"

namespace vit {

Config load_config(const std::optional<std::string>& file, const std::vector<std::string>& overrides) {
  all_models();  // which `model.type` may name
  return load_config(given_config(file, overrides));
}

Config load_config(Config given) {
  if (given.lora.init_from) {
    read_config_of_adapter(given, *given.lora.init_from);
    if (!given.model.init_from) given.model.init_from = base_of_adapter(*given.lora.init_from);
  }
  if (given.model.init_from) {
    given.model.init_from = require_model(*given.model.init_from);
    if (given.lora.r) given.model.init_from = std::filesystem::canonical(*given.model.init_from);  // which stays in use
    read_config_of_model(given, *given.model.init_from);
  }
  complete_config(given);
  return given;
}

void complete_config(Config& config) {
  complete_model(config);
  complete_training(config);
  if (config.lora.r) require_lora_modules(model_of(config), config);
  warn_of_doubtful_keys(config);
}

}  // namespace vit
