#include "kernels/cuda/libraries.hpp"

#include <cublasLt.h>
#include <dlfcn.h>

#include <stdexcept>
#ifdef VIT_CUDNN
#include <cudnn.h>
#endif
#ifdef VIT_NCCL
#include <nccl.h>
#endif

namespace vit::cuda {
namespace {

// Empty for a library whose headers this build did not have.
std::string file_of(Library library) {
#ifdef VIT_CUDNN
  if (library == Library::cudnn) return "libcudnn.so." + std::to_string(CUDNN_MAJOR);
#endif
#ifdef VIT_NCCL
  if (library == Library::nccl) return "libnccl.so." + std::to_string(NCCL_MAJOR);
#endif
  return library == Library::cublas_lt ? "libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR) : "";
}

// It stays loaded until the process ends.
void* open(Library library) { return dlopen(file_of(library).c_str(), RTLD_LAZY | RTLD_GLOBAL); }

void* find(Library library, const char* name) {
  void* handle = open(library);
  void* function = handle != nullptr ? dlsym(handle, name) : nullptr;
  if (function == nullptr) throw std::runtime_error(dlerror());
  return function;
}

}  // namespace

std::string load(Library library) {
  if (file_of(library).empty()) return "this vit_train was built without it";
  return open(library) != nullptr ? "" : dlerror() + std::string("; add its folder to LD_LIBRARY_PATH");
}

}  // namespace vit::cuda

// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage): these are the libraries' names

// Defines a library's function as a call to the loaded one. As a template's friend, it gets its parameters' types from
// the library's own header.
#define FORWARD(library, name)                                                           \
  template <class Signature>                                                             \
  struct Forward##name;                                                                  \
  template <class Result, class... Arguments>                                            \
  struct Forward##name<Result(Arguments...)> {                                           \
    [[gnu::used]] friend Result name(Arguments... arguments) {                           \
      static void* const function = vit::cuda::find(vit::cuda::Library::library, #name); \
      return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);         \
    }                                                                                    \
  };                                                                                     \
  template struct Forward##name<decltype(name)>;                                         \
  [[gnu::used]] static const auto keep_##name = &name

FORWARD(cublas_lt, cublasLtCreate);
FORWARD(cublas_lt, cublasLtDestroy);
FORWARD(cublas_lt, cublasLtGetStatusString);
FORWARD(cublas_lt, cublasLtMatmul);
FORWARD(cublas_lt, cublasLtMatmulAlgoGetHeuristic);
FORWARD(cublas_lt, cublasLtMatmulDescCreate);
FORWARD(cublas_lt, cublasLtMatmulDescDestroy);
FORWARD(cublas_lt, cublasLtMatmulDescSetAttribute);
FORWARD(cublas_lt, cublasLtMatmulPreferenceCreate);
FORWARD(cublas_lt, cublasLtMatmulPreferenceDestroy);
FORWARD(cublas_lt, cublasLtMatmulPreferenceSetAttribute);
FORWARD(cublas_lt, cublasLtMatrixLayoutCreate);
FORWARD(cublas_lt, cublasLtMatrixLayoutDestroy);
FORWARD(cublas_lt, cublasLtMatrixLayoutSetAttribute);

#ifdef VIT_CUDNN
FORWARD(cudnn, cudnnBackendCreateDescriptor);
FORWARD(cudnn, cudnnBackendDestroyDescriptor);
FORWARD(cudnn, cudnnBackendExecute);
FORWARD(cudnn, cudnnBackendFinalize);
FORWARD(cudnn, cudnnBackendGetAttribute);
FORWARD(cudnn, cudnnBackendSetAttribute);
FORWARD(cudnn, cudnnCreate);
FORWARD(cudnn, cudnnDestroy);
FORWARD(cudnn, cudnnGetErrorString);
FORWARD(cudnn, cudnnGetLastErrorString);
FORWARD(cudnn, cudnnGetStream);
FORWARD(cudnn, cudnnGetVersion);
FORWARD(cudnn, cudnnSetStream);

FORWARD(cudnn, cudnnConvolutionBackwardData);
FORWARD(cudnn, cudnnConvolutionBackwardFilter);
FORWARD(cudnn, cudnnConvolutionForward);
FORWARD(cudnn, cudnnCreateConvolutionDescriptor);
FORWARD(cudnn, cudnnCreateFilterDescriptor);
FORWARD(cudnn, cudnnCreateTensorDescriptor);
FORWARD(cudnn, cudnnDestroyConvolutionDescriptor);
FORWARD(cudnn, cudnnDestroyFilterDescriptor);
FORWARD(cudnn, cudnnDestroyTensorDescriptor);
FORWARD(cudnn, cudnnGetConvolutionBackwardDataWorkspaceSize);
FORWARD(cudnn, cudnnGetConvolutionBackwardFilterWorkspaceSize);
FORWARD(cudnn, cudnnGetConvolutionForwardWorkspaceSize);
FORWARD(cudnn, cudnnSetConvolutionMathType);
FORWARD(cudnn, cudnnSetConvolutionNdDescriptor);
FORWARD(cudnn, cudnnSetFilterNdDescriptor);
FORWARD(cudnn, cudnnSetTensorNdDescriptor);
#endif

#ifdef VIT_NCCL
FORWARD(nccl, ncclAllGather);
FORWARD(nccl, ncclAllReduce);
FORWARD(nccl, ncclBroadcast);
FORWARD(nccl, ncclCommDestroy);
FORWARD(nccl, ncclCommGetAsyncError);
FORWARD(nccl, ncclCommInitRank);
FORWARD(nccl, ncclGetErrorString);
FORWARD(nccl, ncclGetUniqueId);
FORWARD(nccl, ncclGroupEnd);
FORWARD(nccl, ncclGroupStart);
FORWARD(nccl, ncclRecv);
FORWARD(nccl, ncclReduce);
FORWARD(nccl, ncclReduceScatter);
FORWARD(nccl, ncclSend);
#endif
// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)
