// cuBLASLt's matrices are column-major, so it sees each of ours transposed, and computes out' = b' a'.
#include "kernels/cuda/cublas_lt.hpp"

#include <bit>
#include <stdexcept>
#include <string>

namespace vit::cuda {
namespace {

constexpr std::size_t kWorkspaceBytes = std::size_t{32} << 20U;  // what NVIDIA advises for Hopper
constexpr int kCandidates = 8;

void check_cublas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw std::runtime_error(std::string("cuBLASLt: ") + cublasLtGetStatusString(status));
}

// An epilogue that does not suit its operands counts as an invalid value.
bool accepted(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH ||
      status == CUBLAS_STATUS_INVALID_VALUE) {
    return false;
  }
  check_cublas(status);
  return true;
}

Index leading(const Tensor& tensor) { return std::max(tensor.stride, tensor.cols); }

template <class T>
void set(cublasLtMatmulDesc_t description, cublasLtMatmulDescAttributes_t attribute, const T& value) {
  check_cublas(cublasLtMatmulDescSetAttribute(description, attribute, static_cast<const void*>(&value), sizeof(T)));
}

void set_pointers(cublasLtMatmulDesc_t description, const LtCall& call) {
  if (call.bias.given()) set(description, CUBLASLT_MATMUL_DESC_BIAS_POINTER, call.bias.data);
  if (call.aux.given()) set(description, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, call.aux.data);
}

// Everything that the choice of an algorithm depends on.
std::vector<Index> key_of(const LtCall& call) {
  std::vector<Index> key{call.transpose_a ? 1 : 0, call.transpose_b ? 1 : 0, call.accumulate ? 1 : 0, call.count,
                         call.epilogue};
  for (const Tensor& t : {call.a, call.b, call.out, call.aux})
    key.insert(key.end(), {t.rows, t.cols, leading(t), static_cast<Index>(t.dtype), alignment(t)});
  return key;
}

}  // namespace

std::uint32_t alignment(const Tensor& tensor) {
  const auto pitch = static_cast<std::uintptr_t>(leading(tensor) * size_of(tensor.dtype));
  return 1U << std::countr_zero(reinterpret_cast<std::uintptr_t>(tensor.data) | pitch | std::uintptr_t{kAlignment});
}

CublasLt::CublasLt(cudaStream_t stream, bool tf32)
    : stream_(stream), tf32_(tf32), workspace_(allocate(kWorkspaceBytes)) {
  cublasLtHandle_t handle = nullptr;
  check_cublas(cublasLtCreate(&handle));
  handle_.reset(handle);
}

int CublasLt::run(const LtCall& call, int offer) {
  const auto [found, is_new] = plans_.try_emplace(key_of(call));
  if (is_new) found->second = make_plan(call);
  auto& [description, a, b, out, algorithms] = found->second;
  set_pointers(description.get(), call);
  const float alpha = 1;
  const float beta = call.accumulate ? 1 : 0;
  const auto count = static_cast<int>(algorithms.size());
  for (int i = offer; i < offer + count; ++i) {
    if (accepted(cublasLtMatmul(handle_.get(), description.get(), &alpha, call.b.data, b.get(), call.a.data, a.get(),
                                &beta, call.out.data, out.get(), call.out.data, out.get(), &algorithms[i % count],
                                workspace_.get(), kWorkspaceBytes, stream_))) {
      return count;
    }
  }
  return 0;
}

CublasLt::Layout CublasLt::layout_of(const Tensor& stack, Index count) {
  const cudaDataType type = stack.dtype == DType::f32   ? CUDA_R_32F
                            : stack.dtype == DType::f16 ? CUDA_R_16F
                                                        : CUDA_R_16BF;
  cublasLtMatrixLayout_t layout = nullptr;
  check_cublas(cublasLtMatrixLayoutCreate(&layout, type, stack.cols, stack.rows / count, leading(stack)));
  Layout owner(layout);
  if (count == 1) return owner;
  const auto matrices = static_cast<std::int32_t>(count);
  const std::int64_t offset = stack.rows / count * leading(stack);
  check_cublas(
      cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &matrices, sizeof matrices));
  check_cublas(
      cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &offset, sizeof offset));
  return owner;
}

CublasLt::Plan CublasLt::make_plan(const LtCall& call) const {
  cublasLtMatmulDesc_t description = nullptr;
  const bool tf32 = tf32_ && call.a.dtype == DType::f32;
  check_cublas(
      cublasLtMatmulDescCreate(&description, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F));
  Plan plan{decltype(Plan::description)(description), layout_of(call.a, call.count), layout_of(call.b, call.count),
            layout_of(call.out, call.count)};
  set(description, CUBLASLT_MATMUL_DESC_TRANSA, call.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(description, CUBLASLT_MATMUL_DESC_TRANSB, call.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(description, CUBLASLT_MATMUL_DESC_EPILOGUE, call.epilogue);
  if (call.aux.given()) set(description, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, std::int64_t{leading(call.aux)});
  set_pointers(description, call);  // whose alignment the heuristic looks at
  plan.algorithms = choose(call, plan);
  return plan;
}

std::vector<cublasLtMatmulAlgo_t> CublasLt::choose(const LtCall& call, const Plan& plan) const {
  cublasLtMatmulPreference_t preference = nullptr;
  check_cublas(cublasLtMatmulPreferenceCreate(&preference));
  const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> owner(preference);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check_cublas(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value));
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{kWorkspaceBytes});
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(call.b));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(call.a));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(call.out));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(call.out));

  std::array<cublasLtMatmulHeuristicResult_t, kCandidates> offers{};
  int count = 0;
  if (!accepted(cublasLtMatmulAlgoGetHeuristic(handle_.get(), plan.description.get(), plan.b.get(), plan.a.get(),
                                               plan.out.get(), plan.out.get(), preference, kCandidates, offers.data(),
                                               &count))) {
    return {};
  }
  std::vector<cublasLtMatmulAlgo_t> algorithms;
  for (int i = 0; i < count; ++i) {
    if (offers.at(i).state == CUBLAS_STATUS_SUCCESS) algorithms.push_back(offers.at(i).algo);
  }
  return algorithms;
}

}  // namespace vit::cuda
