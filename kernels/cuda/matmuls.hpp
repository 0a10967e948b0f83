#pragma once

#include "kernels/cuda/cublas_lt.hpp"
#include "kernels/cuda/launcher.hpp"

namespace vit::cuda {

// One way to run a matmul.
struct MatmulChoice {
  bool fuses = true;  // its epilogue or its bias's gradient, where cuBLASLt can
  int offer = 0;      // among the heuristic's algorithms
};

// Gives cuBLASLt as much of each matmul and its epilogue as it takes, and the rest to kernels of ours.
class Matmuls {
 public:
  Matmuls(Launcher& launcher, const CudaOptions& options, int major);  // of the compute capability

  // Whether `MatmulChoice::fuses` makes a difference to it.
  bool can_fuse(const MatMul& op) const;

  // Returns how many algorithms there were to choose from.
  int run(MatMul op, MatmulChoice choice);

  // Each operand is `count` matrices, one above the other. There is no `b_sums` or epilogue, and a bias only for one.
  int multiply(const MatMul& op, Index count = 1, int offer = 0);

 private:
  int multiply_padded(const MatMul& op, int offer);
  int run_fused(MatMul op, int offer);
  const char* why_not_fused(const MatMul& op) const;
  LtCall call_for(const MatMul& op, Index count = 1);

  Launcher& launcher_;
  Index large_;
  CublasLt library_;
  Buffer vector_;  // for a bias or its gradient
};

}  // namespace vit::cuda
