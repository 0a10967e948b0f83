// CUTLASS's grouped matmul on tensor cores. It reads the sizes from the GPU's memory, in one launch for all experts.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/tensor.hpp"

namespace vit::cuda {

// Each pointer is to an array on the GPU, with an entry for each matmul. The rows of all operands are aligned to 16
// bytes.
struct GroupedProblems {
  struct Operand {
    void** data;
    std::int64_t* strides;

    VIT_PORTABLE void put(Index i, const Tensor& matrix) const {
      data[i] = matrix.data;
      strides[i] = matrix.stride;
    }
  };

  struct Size {
    int rows;  // all three are zero for an expert without tokens
    int cols;
    int inner;
  };

  int count;
  DType dtype;       // 16 bits
  bool transpose_a;  // then the product is added to `out`, which is f32
  bool transpose_b;
  Operand a;
  Operand b;
  Operand out;
  Size* sizes;
};

bool has_cutlass();  // whether the build had its headers

// It needs sm_80.
void multiply_with_cutlass(cudaStream_t stream, const GroupedProblems& problems);

}  // namespace vit::cuda
