// A data set with a file for each image.
#pragma once

#include <map>
#include "lib/data/images/dataset.hpp"

namespace vit {

struct LabelledFile {
  std::string path;
  int label = 0;
};
using ImageList = std::vector<LabelledFile>;

// `files` has them all, in sorted order.
std::shared_ptr<const Dataset> open_image_files(ImageList list, std::shared_ptr<const FileSet> files,
                                                const Config& config, Phase phase);

// These files as a test set, all with the label 0.
ImageSplits unlabelled_images(const std::vector<std::string>& files, const Config& config, const World& world);

// All ranks call this, and each decodes its share of the files. All get the fault of each broken one, by its index.
std::map<Index, std::string> find_broken_images(const std::vector<std::string>& paths, const Config& config,
                                                const World& world);

// The same for this rank's share of a data set alone, as far as that is cheap.
std::vector<std::string> check_images(const Dataset& dataset, Range images, Index threads);

}  // namespace vit
