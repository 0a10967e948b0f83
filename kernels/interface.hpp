#pragma once

namespace vit {

// The base of every class with virtual functions. Such an object is owned through a pointer, and never copied.
class Interface {
 public:
  Interface() = default;
  Interface(const Interface&) = delete;
  Interface& operator=(const Interface&) = delete;
  virtual ~Interface() = default;
};

}  // namespace vit
