#include "kernels/cuda/cutlass/grouped.hpp"

#ifdef VIT_CUTLASS

#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/device/gemm_grouped.h>
#include <cutlass/gemm/kernel/default_gemm_grouped.h>

#include <stdexcept>
#include <string>

namespace vit::cuda {
namespace {

namespace gemm = cutlass::gemm;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

static_assert(sizeof(gemm::GemmCoord) == sizeof(GroupedProblems::Size));

// Four stages of these tiles take 64 KiB of shared memory, which every GPU from sm_80 on has.
template <class In, class LayoutA, class LayoutB, class Out>
void run(cudaStream_t stream, const GroupedProblems& problems, float beta) {
  constexpr auto kPlain = cutlass::ComplexTransform::kNone;
  using Epilogue = cutlass::epilogue::thread::LinearCombination<Out, 16 / sizeof(Out), float, float>;
  using Kernel = gemm::kernel::DefaultGemmGrouped<
      In, LayoutA, kPlain, 8, In, LayoutB, kPlain, 8, Out, RowMajor, float, cutlass::arch::OpClassTensorOp,
      cutlass::arch::Sm80, gemm::GemmShape<128, 128, 32>, gemm::GemmShape<64, 64, 32>, gemm::GemmShape<16, 8, 16>,
      Epilogue, gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle, 4,
      gemm::kernel::GroupScheduleMode::kDeviceOnly>::GemmKernel;
  using Grouped = gemm::device::GemmGrouped<Kernel>;
  static const int blocks = Grouped::sufficient();  // as many as are resident at once
  const auto& [count, dtype, transpose_a, transpose_b, a, b, out, sizes] = problems;
  const typename Grouped::Arguments arguments(
      reinterpret_cast<gemm::GemmCoord*>(sizes), count, blocks, typename Epilogue::Params(1, beta),
      reinterpret_cast<In**>(a.data), reinterpret_cast<In**>(b.data), reinterpret_cast<Out**>(out.data),
      reinterpret_cast<Out**>(out.data), a.strides, b.strides, out.strides, out.strides);
  const cutlass::Status status = Grouped()(arguments, nullptr, stream);
  if (status != cutlass::Status::kSuccess)
    throw std::runtime_error(std::string("CUTLASS's grouped matmul failed: ") + cutlassGetStatusString(status));
}

template <class In>
void run(cudaStream_t stream, const GroupedProblems& problems) {
  if (problems.transpose_a) return run<In, ColumnMajor, RowMajor, float>(stream, problems, 1);
  (problems.transpose_b ? run<In, RowMajor, ColumnMajor, In> : run<In, RowMajor, RowMajor, In>)(stream, problems, 0);
}

}  // namespace

bool has_cutlass() { return true; }

void multiply_with_cutlass(cudaStream_t stream, const GroupedProblems& problems) {
  problems.dtype == DType::f16 ? run<cutlass::half_t>(stream, problems) : run<cutlass::bfloat16_t>(stream, problems);
}

}  // namespace vit::cuda

#else

bool vit::cuda::has_cutlass() { return false; }
void vit::cuda::multiply_with_cutlass(cudaStream_t /*stream*/, const GroupedProblems& /*problems*/) {}

#endif
