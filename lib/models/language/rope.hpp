// The rotary embedding's frequencies, with their scaling for longer contexts, and its fields in config.json.
#pragma once

#include "lib/config/config.hpp"
#include "lib/models/common/hub_json.hpp"

namespace vit {

std::vector<std::string> rope_keys();
void check_rope(Config& config);

std::vector<double> rope_frequencies(const ModelConfig& model, Index head_dim);
double rope_scale(const ModelConfig& model);  // of Q and K

void take_rope(const nlohmann::json& json, HubSettings& found);
void add_rope(const ModelConfig& model, nlohmann::ordered_json& json);

}  // namespace vit
