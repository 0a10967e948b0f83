// The JSON files of a Hugging Face ViT, which describe the model and its input.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "lib/config/config.hpp"

namespace vit {

inline constexpr const char* kStemModelType = "vit_train_stem";  // so that transformers refuses such a model

// Sets the keys that are still open from config.json, which is `json`, and from the preprocessor's file.
void follow_vit_folder(Config& config, const std::string& folder, const nlohmann::json& json);

// Those of config.json. It is empty when the classes have no names.
std::vector<std::string> label_names_in(const nlohmann::json& json);

std::string vit_config_json(const Config& config);

// What makes transformers' image processor give the pixels that the model was trained on.
std::string preprocessor_json(const Config& config);

}  // namespace vit
