// Reads the weights of a Hugging Face ViT, with or without a classifier.
#pragma once

#include "lib/data/task.hpp"
#include "lib/parallel/parameters.hpp"

namespace vit {

// As Model::load_weights. A head that was trained for other labels than the config's is of no use to training, which
// starts one from zero. Evaluation refuses it.
std::vector<std::string> load_pretrained_vit(const Config& config, Use use, const StageParameters& stages,
                                             Parameters& parameters);

}  // namespace vit
