// Which code multiplies matrices on a CPU, and what that code keeps in memory. The CPU backend follows these rules, and
// the planner asks them about a CPU that a machine file describes.
#pragma once

#include <array>
#include <set>
#include <utility>

#include "kernels/ops.hpp"

namespace vit::cpu {

enum class MatMulRoute : std::uint8_t {
  tiles,           // our own kernel, which packs operands into a little memory for each thread
  onednn,          // which keeps packed copies of weights
  onednn_widened,  // oneDNN on f32 copies of 16-bit operands, for which the CPU has no instructions
};

struct MatMulPolicy {
  bool has_tiles = true;        // our own kernel is the faster one with AVX2 and AVX-512 only
  bool bf16_on_onednn = false;  // oneDNN has bf16 instructions that our kernel lacks, such as AMX

  static MatMulPolicy of_this_cpu();

  MatMulRoute route(DType operands) const;
};

// Whether oneDNN may keep a packed copy of a further weight, when its copies so far take `packed_bytes`. A weight that
// gets none is packed again for each matmul.
bool has_room_to_pack(const Tensor& weight, Index packed_bytes);

// Adds up the memory that the CPU backend would keep after a series of matmuls, without running them. Like the backend,
// it tells weights apart by their addresses.
class MatMulMemory {
 public:
  explicit MatMulMemory(MatMulPolicy policy) : policy_(policy) {}

  void add(const MatMul& op);
  Index bytes() const;

 private:
  MatMulPolicy policy_;
  std::set<std::pair<const std::byte*, bool>> packed_;  // each weight, and whether it is transposed
  Index packed_bytes_ = 0;
  std::array<Index, 3> widened_{};  // the most elements of a, of b, and of a result that is not f32
};

}  // namespace vit::cpu
