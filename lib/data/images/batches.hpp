#pragma once

#include "lib/data/images/dataset.hpp"
#include "lib/data/loader.hpp"

namespace vit {

// Shuffled and augmented for training. Images that must be decoded or altered on the host take `threads` threads.
std::unique_ptr<BatchSource> image_batches(const Dataset& dataset, const Config& config, Use use, Index threads = 1);

// Checks those images, as far as that is cheap. Throws InputError.
void check_images(const Dataset& dataset, Range images, Index threads);

}  // namespace vit
