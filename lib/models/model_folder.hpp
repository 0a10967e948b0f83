// Where a trained model lies, and what its folder says about the config.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>

#include "lib/data/listing.hpp"

namespace vit {

// Which weights a path means. A model's or a checkpoint's folder means its own, and a run's folder its newest.
std::optional<std::string> find_model(const std::string& folder);

// As that, but it throws InputError, with advice, if there is none.
std::string require_model(const std::string& folder);

// The folder of the run that has written this model or checkpoint, if it still lies in it.
std::optional<std::string> run_of(const std::string& model);

// Whether `given` names the model's folder `stored`, or the run that it is the newest of. Neither needs to exist.
bool names_the_place(const std::string& given, const std::string& stored);

// Sets the keys that are still open, `model.type` first.
void read_config_of_model(Config& config, const std::string& folder);

// Those of a config.json. It is empty when the classes have no names, for which transformers writes LABEL_n.
std::vector<std::string> label_names_in(const nlohmann::json& json);

// That of `model.init_from`, once the config is loaded. `base` is where the base of a LoRA run's checkpoint now lies.
StoredModel stored_model(const Config& config, const std::optional<std::string>& base = {});

}  // namespace vit
