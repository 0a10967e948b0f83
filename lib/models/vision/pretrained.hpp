// Reads an image model's weights, with or without a classifier.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "lib/checkpoint/stored_weights.hpp"
#include "lib/data/task.hpp"

namespace vit {

// As Model::load_weights. A head that was trained for other labels than the config's is of no use to training, which
// starts one from zero. Evaluation refuses a model without a head, unless it is after the embeddings.
std::vector<std::string> load_image_model(const Config& config, const TensorNames& names, Use use,
                                          const StageParameters& stages, Parameters& parameters);

bool has_classifier(const std::string& folder);

// Those of a config.json. It is empty when the classes have no names.
std::vector<std::string> label_names_in(const nlohmann::json& json);

}  // namespace vit
