#pragma once

#include "kernels/cuda/cublas_lt.hpp"
#include "kernels/cuda/launcher.hpp"

namespace vit::cuda {

// Gives cuBLASLt as much of each matmul and its epilogue as it takes, and the rest to kernels of ours.
class Matmuls {
 public:
  Matmuls(Launcher& launcher, bool tf32, int major);  // of the compute capability

  void run(MatMul op);

  // Each operand is `count` matrices, one above the other. There is no `b_sums` or epilogue, and a bias only for one.
  void multiply(const MatMul& op, Index count = 1);

 private:
  bool with_bias_gradient(const MatMul& op);
  bool with_gelu(const MatMul& op, GeluForm form, const Tensor& aux, const Tensor& out);
  LtCall call_for(const MatMul& op, Index count = 1);

  Launcher& launcher_;
  int major_;
  CublasLt library_;
  Buffer vector_;  // for a bias or its gradient
};

}  // namespace vit::cuda
