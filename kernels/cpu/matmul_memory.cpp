#include "kernels/cpu/matmul_memory.hpp"

#include <algorithm>
#include <string_view>

#include "kernels/cpu/instruction_sets.hpp"
#include "kernels/cpu/kernels.hpp"

namespace vit::cpu {

MatMulPolicy MatMulPolicy::of_this_cpu() {
  const bool has_tiles = std::string_view(simd_target()).starts_with("AVX");
  return {.has_tiles = has_tiles, .bf16_on_onednn = has_tiles ? has_amx() : has_avx512_bf16()};
}

MatMulRoute MatMulPolicy::route(DType operands) const {
  if (operands == DType::bf16 && bf16_on_onednn) return MatMulRoute::onednn;
  if (has_tiles) return MatMulRoute::tiles;
  return operands == DType::f32 ? MatMulRoute::onednn : MatMulRoute::onednn_widened;
}

bool has_room_to_pack(const Tensor& weight, Index packed_bytes) {
  constexpr Index kPackedBudget = Index{64} << 20U;  // holds all of a small model, and adds little to a large one
  return packed_bytes + weight.bytes() <= kPackedBudget;
}

void MatMulMemory::add(const MatMul& op) {
  const MatMulRoute route = policy_.route(op.a.dtype);
  if (route == MatMulRoute::onednn_widened) {
    widened_ = {std::max(widened_[0], op.a.size()), std::max(widened_[1], op.b.size()),
                std::max(widened_[2], op.out.dtype == DType::f32 ? 0 : op.out.size())};
  }
  const bool packs = route == MatMulRoute::onednn && op.b_is_weight && has_room_to_pack(op.b, packed_bytes_);
  if (packs && packed_.emplace(op.b.data, op.transpose_b).second) packed_bytes_ += op.b.bytes();
}

Index MatMulMemory::bytes() const {
  return packed_bytes_ + (widened_[0] + widened_[1] + widened_[2]) * size_of(DType::f32);
}

}  // namespace vit::cpu
