#pragma once

#include <stdexcept>
#include <string>

namespace vit {

// The arguments, the config or a file that they name is wrong. The process exits with 2.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The system could not open or read a file that is there, which says nothing about what the file holds.
class IoError : public InputError {
 public:
  using InputError::InputError;
};

// The run failed in a way that every rank sees at the same point, so they can stop together. The process exits with 1.
class RunError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The error's text, or better words where the standard library's leave out what has failed.
std::string explain(const std::exception& error);

}  // namespace vit
