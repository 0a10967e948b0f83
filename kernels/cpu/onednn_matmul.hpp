#pragma once

#include <memory>
#include <string>

#include "kernels/ops.hpp"

namespace vit::cpu {

// Matmuls on oneDNN, without their epilogue and `b_sums`. Each shape's primitive is made once, and weights are packed
// once a step.
class OneDnnMatMul {
 public:
  OneDnnMatMul();
  ~OneDnnMatMul();

  static std::string library();

  void run(const MatMul& op);  // no dimension may be empty
  void forget_weights();

 private:
  class Cache;
  std::unique_ptr<Cache> cache_;
};

}  // namespace vit::cpu
