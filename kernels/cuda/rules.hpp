// How the GPU backend routes work, as far as shapes decide it. The planner prices a step by the same rules.
#pragma once

#include "kernels/causal_mask.hpp"

namespace vit::cuda {

// The fastest matmuls need each row of each operand to begin and end at a multiple of 16 bytes.
inline bool has_aligned_rows(const Tensor& tensor) {
  const Index step = 16 / size_of(tensor.dtype);
  return reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0 && tensor.cols % step == 0 &&
         tensor.stride % step == 0;
}

inline Index multiply_adds(const MatMul& op) { return op.a.size() * op.out.cols; }

// Below this many multiply-adds, or with a short side, aligned copies of a matmul's operands cost more than they gain.
inline constexpr Index kLargeMatmul = Index{1} << 30U;

inline bool needs_padding(const MatMul& op, Index large = kLargeMatmul) {
  constexpr Index kLeastSide = 64;
  return multiply_adds(op) >= large && std::min({op.a.rows, op.a.cols, op.out.cols}) >= kLeastSide &&
         !(has_aligned_rows(op.a) && has_aligned_rows(op.b) && has_aligned_rows(op.out));
}

// The shapes of those copies. An operand that can stay where it is has an empty one.
struct PaddedOperands {
  explicit PaddedOperands(const MatMul& op) {
    const Index step = 16 / size_of(op.a.dtype);
    const Index m = round_up(op.out.rows, op.transpose_a ? step : 1);
    const Index k = round_up(op.transpose_a ? op.a.rows : op.a.cols, !op.transpose_a || op.transpose_b ? step : 1);
    const Index n = round_up(op.out.cols, step);
    const auto copy_of = [](const Tensor& own, Index rows, Index cols) {
      return has_aligned_rows(own) && own.rows == rows && own.cols == cols ? Tensor{}
                                                                           : Tensor{nullptr, own.dtype, rows, cols};
    };
    a = op.transpose_a ? copy_of(op.a, k, m) : copy_of(op.a, m, k);
    b = op.transpose_b ? copy_of(op.b, n, k) : copy_of(op.b, k, n);
    out = copy_of(op.out, m, n);
  }

  Index bytes() const { return a.bytes() + b.bytes() + out.bytes(); }

  Tensor a, b, out;
};

// Whether a matmul's copy is a plain residual addition, which cuBLASLt does as it writes the result.
inline bool adds_in_place(const MatMul& op) {
  const auto* copy = std::get_if<DropoutAdd>(&op.epilogue);
  if (copy == nullptr || op.accumulate || copy->dropout.active() || copy->drop_path.active()) return false;
  const Tensor& to = copy->to;
  return copy->plus.data == to.data && copy->plus.stride == to.stride && copy->plus.dtype == to.dtype &&
         (to.dtype == DType::f32 || to.dtype == op.a.dtype);
}

// Null if cuBLASLt's epilogue computes this GELU. That is not documented to be as exact as fp32.
inline const char* why_no_gelu_epilogue(GeluForm form, DType dtype) {
  if (form != GeluForm::tanh) return "cuBLASLt has only the tanh form";
  return dtype == DType::f32 ? "the epilogue is only for 16-bit results" : nullptr;
}

// Null if CUTLASS is asked to take this grouped matmul.
inline const char* why_no_grouped_kernel(const GroupedMatMul& op) {
  if (op.a.dtype == DType::f32) return "tensor cores take it only in 16 bits";
  const bool aligned = has_aligned_rows(op.a) && has_aligned_rows(op.b) && has_aligned_rows(op.out) && op.a.cols > 0;
  return aligned ? nullptr : "the model's or an expert's width is not a multiple of 8";
}

// Null if cuDNN's fused kernels are asked to take this attention.
inline const char* why_no_fused_attention(const AttentionShape& shape, DType dtype) {
  if (dtype == DType::f32) return "cuDNN has none in fp32";
  if (shape.head_dim % 8 != 0 || shape.head_dim > 128) return "a head's size is not a multiple of 8 up to 128";
  if (shape.queries.size() < 2 || shape.keys.size() < 2) return "it has one query or one key";
  return is_masked(shape) && shape.queries != shape.keys ? "its causal mask is not on the diagonal" : nullptr;
}

}  // namespace vit::cuda
