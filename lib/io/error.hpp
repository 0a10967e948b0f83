#pragma once

#include <stdexcept>

namespace vit {

// The arguments, the config or a file that they name is wrong. The process exits with 2.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The run failed in a way that every rank sees at the same point, so they can stop together. The process exits with 1.
class RunError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace vit
