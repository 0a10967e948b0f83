#pragma once

#include <cublasLt.h>

#include <map>
#include <vector>

#include "kernels/cuda/runtime.hpp"

namespace vit::cuda {

// One call of cuBLASLt, on our row-major tensors: out = epilogue(a b), or of a b + out.
struct LtCall {
  Tensor a;
  Tensor b;
  Tensor out;
  bool transpose_a = false;
  bool transpose_b = false;
  bool accumulate = false;
  Index count = 1;  // a, b and out are each this many matrices, one above the other
  cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  Tensor bias;  // or its gradient; in the type of `out`, and aligned as an allocation is
  Tensor aux;   // GELU's input
};

// Of every row, in bytes, as far as it matters to cuBLASLt.
std::uint32_t alignment(const Tensor& tensor);

// The heuristic is asked once for each shape, and offers several algorithms.
class CublasLt {
 public:
  CublasLt(cudaStream_t stream, bool tf32);

  // Runs that offer, or the next that cuBLASLt accepts, and returns how many there are. That is 0, with nothing
  // written, if it has no algorithm or refuses all of them.
  int run(const LtCall& call, int offer = 0);

 private:
  using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  struct Plan {
    Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> description;
    Layout a;
    Layout b;
    Layout out;
    std::vector<cublasLtMatmulAlgo_t> algorithms;  // the best first
  };

  static Layout layout_of(const Tensor& stack, Index count);
  Plan make_plan(const LtCall& call) const;
  std::vector<cublasLtMatmulAlgo_t> choose(const LtCall& call, const Plan& plan) const;

  cudaStream_t stream_;
  bool tf32_;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  Buffer workspace_;
  std::map<std::vector<Index>, Plan> plans_;
};

}  // namespace vit::cuda
