// NumPy's arrays and integers, as they lie in a pickle. `what` names the value in messages.
#pragma once

#include <string>
#include <vector>

#include "lib/data/images/pickle.hpp"

namespace vit {

struct PickledArray {
  std::string dtype;  // such as "u1"; always little-endian
  std::vector<Index> shape;
  Range bytes;  // in the file, row by row
};

// An array of integers, whose bytes match its shape.
PickledArray read_array(const Pickle& pickle, const PickledValue& value, const std::string& what);

// A list or an array of exactly `count` integers.
std::vector<Index> read_integers(const Pickle& pickle, const PickledValue& value, Index count, const std::string& what);

}  // namespace vit
