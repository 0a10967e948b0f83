// A data set with a JPEG or PNG file for each image.
#pragma once

#include "lib/data/images/dataset.hpp"

namespace vit {

struct ImageList {
  std::vector<std::string> paths;
  std::vector<int> labels;
};

// All ranks call this with lists of the same images, and each looks up its share of the files for all.
std::shared_ptr<const Dataset> open_image_files(ImageList list, const Config& config, const World& world);

// These files as a test set, all with the label 0.
ImageSplits unlabelled_images(const std::vector<std::string>& files, const Config& config, const World& world);

}  // namespace vit
