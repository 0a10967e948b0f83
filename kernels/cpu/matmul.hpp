#pragma once

#include <memory>
#include <string>

#include "kernels/ops.hpp"

namespace vit::cpu {

// Matrix products on oneDNN, or as a StripProduct. Each shape's primitive is made once, and weights are packed once a
// step.
class Multiplier {
 public:
  Multiplier();
  ~Multiplier();

  static std::string library();
  static bool has_instructions(DType dtype);

  void run(const MatMul& op);  // no dimension may be empty
  void forget_weights();

 private:
  class Cache;
  std::unique_ptr<Cache> cache_;
};

}  // namespace vit::cpu
