#pragma once

#include "lib/data/images/dataset.hpp"
#include "lib/data/loader.hpp"

namespace vit {

// The images of the folder `data.path`, or nothing if it has none in classes. For evaluation the training set is empty.
// All ranks call this, and only rank 0 lists the folder. It adds the broken images that it skips to the config.
std::optional<ImageSplits> open_image_folder(Config& config, const World& world, Use use);

}  // namespace vit
