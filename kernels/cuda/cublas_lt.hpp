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

// The algorithm for each shape is chosen once, by the heuristic and never by timing, so that a run repeats.
class CublasLt {
 public:
  CublasLt(cudaStream_t stream, bool tf32);

  // Returns false, with nothing written, if cuBLASLt has no algorithm, or refuses all that it offered.
  bool run(const LtCall& call);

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
