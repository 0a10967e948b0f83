#pragma once

#include "lib/data/images/dataset.hpp"
#include "lib/data/loader.hpp"

namespace vit {

// The images of the folder `data.path`, or nothing if it has none in classes. For evaluation the training set is empty.
// All ranks call this, and only rank 0 lists the folder.
std::optional<ImageSplits> open_image_folder(const Config& config, const DataRequest& request, const World& world);

}  // namespace vit
