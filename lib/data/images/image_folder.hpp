#pragma once

#include "lib/data/images/dataset.hpp"

namespace vit {

enum class Splits : std::uint8_t { both, test };  // whose images are going to be read

// The images of <data.path>/<split>/<class>/<image>. Nothing, if the path has no folder with a split's name. The
// training set may be empty. All ranks call this, and only rank 0 lists the folder.
std::optional<ImageSplits> open_image_folder(const Config& config, const World& world, Splits splits);

}  // namespace vit
