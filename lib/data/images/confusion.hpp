#pragma once

#include "lib/data/images/dataset.hpp"
#include "lib/data/task.hpp"

namespace vit {

// Counts each pair of a true and a predicted label. It saves confusion.json, and reports the accuracy of each class.
std::unique_ptr<Scorer> make_confusion_matrix(const Dataset& truth, std::vector<std::string> label_names);

}  // namespace vit
