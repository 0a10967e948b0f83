// What attention and convolution both need of cuDNN.
#pragma once

#include <cudnn.h>

#include <stdexcept>
#include <string>

#include "kernels/cuda/runtime.hpp"

namespace vit::cuda {

using CudnnHandle = Owned<cudnnHandle_t, cudnnDestroy>;

inline void check(cudnnStatus_t status, const std::string& action) {
  if (status != CUDNN_STATUS_SUCCESS)
    throw std::runtime_error("cuDNN cannot " + action + "; try cuda.cudnn: false. " + cudnnGetErrorString(status));
}

inline CudnnHandle start_cudnn(cudaStream_t stream) {
  cudnnHandle_t handle = nullptr;
  check(cudnnCreate(&handle), "start");
  CudnnHandle owner(handle);
  check(cudnnSetStream(handle, stream), "start");
  return owner;
}

}  // namespace vit::cuda
