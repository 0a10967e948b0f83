#pragma once

#include "lib/data/dataset.hpp"

namespace vit {

// Lists <split>/<class>/<image>, and opens no image. Nothing, if `path` has no folder with a split's name.
// The training set may be empty.
std::optional<Data> open_image_folder(const std::string& path, Index image_size, Resample resample);

// These files as a test set, all with the label 0.
Data unlabelled_images(const std::vector<std::string>& files, Index image_size, Resample resample);

}  // namespace vit
