#include "lib/plan/gpu_detours.hpp"

#include "kernels/cuda/rules.hpp"

namespace vit {
namespace {

// An epilogue that is a pass of its own reads the result, which the matmul has then had to write.
Detour detour(const MatMul& op) {
  const bool padded = cuda::needs_padding(op);
  Detour detour;
  const auto add_pass = [&](Index bytes) { detour = {detour.bytes + static_cast<double>(bytes), detour.launches + 1}; };
  if (padded) {
    const cuda::PaddedOperands copies(op);
    for (const Tensor& copy : {copies.a, copies.b, copies.out}) {
      if (copy.size() > 0) add_pass(2 * copy.bytes());
    }
    if (op.b_sums.given()) add_pass(op.b.bytes());
  }
  const auto leaves_out = [&](GeluForm form) {
    return padded || cuda::why_no_gelu_epilogue(form, op.out.dtype) != nullptr;
  };
  if (const auto* gelu = std::get_if<Gelu>(&op.epilogue); gelu != nullptr && leaves_out(gelu->form))
    add_pass(op.out.bytes());
  const auto* backward = std::get_if<GeluBackward>(&op.epilogue);
  const bool copies = std::holds_alternative<DropoutAdd>(op.epilogue) && (padded || !cuda::adds_in_place(op));
  if (copies || (backward != nullptr && leaves_out(backward->form))) add_pass(2 * op.out.bytes());
  return detour;
}

// A machine's rate for attention in fp32 is that of batched matmuls already.
Detour detour(const Attention& op, bool backward) {
  const AttentionShape& shape = op.shape;
  const DType dtype = op.qkv.q.tensor.dtype;
  if (dtype == DType::f32) return {};
  const auto tasks = static_cast<double>(shape.samples.size() * shape.query_heads());
  const double visible = tasks * static_cast<double>(visible_pairs(shape));
  // Scores, and in backward their weights' gradients, are written and read in f32. What softmax makes of them is
  // 16-bit.
  if (cuda::why_no_fused_attention(shape, dtype) != nullptr)
    return {visible * (backward ? 26 : 12), backward ? 12 : 6, true};
  // A mask for dropout, and a bias for windows and documents, are written once and read by each head.
  const auto scores = static_cast<double>(shape.queries.size() * shape.keys.size());
  Detour masks;
  if (op.dropout.active()) masks = {2 * (tasks * scores + visible), 1};
  if (!hides_early_keys(shape)) return masks;
  return {masks.bytes + 2 * (static_cast<double>(shape.samples.size()) * scores + visible), masks.launches + 1};
}

}  // namespace

Detour gpu_detour(const Op& op) {
  if (const auto* matmul = std::get_if<MatMul>(&op)) return detour(*matmul);
  if (const auto* backward = std::get_if<AttentionBackward>(&op)) return detour(backward->forward, true);
  const auto* forward = std::get_if<Attention>(&op);
  return forward != nullptr ? detour(*forward, false) : Detour{};
}

}  // namespace vit
