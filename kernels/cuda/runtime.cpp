#include "kernels/cuda/runtime.hpp"

#include <fmt/format.h>

#include <cstring>
#include <stdexcept>

#include "kernels/cuda/backend.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/libraries.hpp"

namespace vit::cuda {
namespace {

std::string version_name(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

std::string why_no_gpu(cudaError_t status) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (status == cudaErrorStubLibrary) return "there is no NVIDIA driver, only the CUDA Toolkit's stub of it";
  if (driver == 0) return "there is no NVIDIA driver";
  if (status == cudaErrorInsufficientDriver) {
    return fmt::format(
        "the NVIDIA driver is too old: it supports CUDA {}, and this build needs {}. Update it, or build "
        "against an older CUDA Toolkit",
        version_name(driver), version_name(CUDART_VERSION));
  }
  if (status == cudaSuccess || status == cudaErrorNoDevice)
    return "no GPU is visible; check CUDA_VISIBLE_DEVICES, and that the job asked for one";
  return fmt::format("CUDA cannot start: {}", cudaGetErrorString(status));
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) throw std::runtime_error(fmt::format("cannot {}: {}", action, cudaGetErrorString(status)));
}

cudaDeviceProp properties() {
  int ordinal = 0;
  cudaDeviceProp properties{};
  check(cudaGetDevice(&ordinal), "find the GPU");
  check(cudaGetDeviceProperties(&properties, ordinal), "read the GPU's properties");
  return properties;
}

Index free_bytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "measure the GPU's memory");
  return static_cast<Index>(free);
}

Buffer allocate(Index bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, round_up(std::max<Index>(bytes, 1), kAlignment));
  if (status == cudaErrorMemoryAllocation) {
    constexpr Index kMiB = Index{1} << 20U;
    throw std::runtime_error(fmt::format("the GPU is out of memory: {} MiB more are needed, and {} MiB are free. {}",
                                         ceil_div(bytes, kMiB), free_bytes() / kMiB, kGpuMemoryAdvice));
  }
  check(status, "allocate GPU memory");
  return {static_cast<std::byte*>(memory), [](void* pointer) { cudaFree(pointer); }};
}

}  // namespace vit::cuda

vit::Gpu vit::select_gpu(int place) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) throw std::runtime_error(cuda::why_no_gpu(status));
  Gpu gpu{.ordinal = place % count};
  cuda::check(cudaSetDevice(gpu.ordinal), "use the GPU");
  const cudaDeviceProp properties = cuda::properties();
  gpu.name = properties.name;
  gpu.has_bf16 = properties.major >= 8;
  std::memcpy(gpu.identity.data(), &properties.uuid, sizeof gpu.identity);
  if (const cudaError_t loaded = cuda::load_a_kernel(); loaded != cudaSuccess) {
    throw std::runtime_error(fmt::format("this build cannot run on the {}, which is sm_{}{}: {}", gpu.name,
                                         properties.major, properties.minor, cudaGetErrorString(loaded)));
  }
  if (const std::string cause = cuda::load(cuda::Library::cublas_lt); !cause.empty()) throw std::runtime_error(cause);
  gpu.free_bytes = cuda::free_bytes();
  return gpu;
}

bool vit::has_nccl() { return cuda::load(cuda::Library::nccl).empty(); }
