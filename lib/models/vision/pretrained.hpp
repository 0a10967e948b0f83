// Reads an image model's weights, with or without a classifier.
#pragma once

#include "lib/checkpoint/stored_weights.hpp"
#include "lib/data/task.hpp"
#include "lib/engine/model.hpp"

namespace vit {

// As Model::open_first_weights. A head that was trained for other labels than `classes` is of no use to training, which
// starts one from zero. Evaluation refuses a model without a head, unless it is after the embeddings.
FirstWeights open_image_model(const Config& config, const StoredModel& from, const std::vector<std::string>& classes,
                              const TensorNames& names, Phase phase, const StageParameters& stages);

bool has_classifier(const StoredModel& model);

// Whether `model.init_from` scores each label on its own, and not by softmax.
bool has_sigmoid_scores(const Config& config);

}  // namespace vit
