// Python's pickles, read as data. A pickle is a program for a stack machine, and its danger is the step that calls a
// function. Here that step only records what would have been called, and any function but NumPy's few is refused.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "lib/base/extent.hpp"

namespace vit {

// What NumPy's pickles name.
enum class PickledFunction : std::uint8_t { reconstruct, from_buffer, scalar, ndarray, dtype };

struct PickledValue {
  enum class Kind : std::uint8_t { other, integer, string, list, dict, function, call };

  Kind kind = Kind::other;
  PickledFunction function{};  // of a function, or of a call to it
  Index integer = 0;
  Range bytes;                             // where a string, of text or of bytes, lies in the file; it stays there
  std::vector<const PickledValue*> items;  // a dict's keys and values take turns; a call has its arguments, then state
};

// Protocols 2 to 5. Everything here throws InputError.
class Pickle {
 public:
  explicit Pickle(Extent file);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const Extent& file() const { return file_; }

  // The value of a key in the dict that the file holds.
  const PickledValue& at(const std::string& key) const;

  // The start of a string, which is all of any name. It is empty for another kind of value.
  std::string text(const PickledValue& value) const;

 private:
  Extent file_;
  std::deque<PickledValue> values_;  // which may refer to each other in cycles
  const PickledValue* root_;
};

}  // namespace vit
