#pragma once

#include "lib/data/images/dataset.hpp"
#include "lib/data/loader.hpp"

namespace vit {

// Shuffled and augmented for training. Images that must be decoded or altered on the host take `threads` threads.
std::unique_ptr<BatchSource> image_batches(const Dataset& dataset, const Config& config, Phase phase,
                                           Index threads = 1);

}  // namespace vit
