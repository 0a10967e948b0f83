// Image classification.
#pragma once

#include "lib/data/images/dataset.hpp"
#include "lib/data/task.hpp"

namespace vit {

const Task& image_classification();

std::shared_ptr<const Data> image_data(ImageSplits splits);
const ImageSplits& image_splits(const Data& data);  // which this task has opened

}  // namespace vit
