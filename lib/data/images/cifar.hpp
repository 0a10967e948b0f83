#pragma once

#include "lib/data/images/dataset.hpp"

namespace vit {

// CIFAR-10, or else CIFAR-100, in either edition: as its folder, that folder's parent, or an archive. Nothing, if
// `path` holds neither. Every file's size and every label is checked. All ranks call this, and throw together.
std::optional<ImageSplits> open_cifar(const std::string& path, const Resize& resize, const World& world);

}  // namespace vit
