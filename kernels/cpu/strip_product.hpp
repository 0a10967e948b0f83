#pragma once

#include <map>
#include <tuple>

#include "kernels/cpu/memory.hpp"

namespace vit::cpu {

// Packed weights are copies, so only this many bytes are kept. The others are packed for each product.
inline constexpr Index kPackedBudget = Index{64} << 20U;

// Large f32 products on AVX2 and AVX-512, where oneDNN leaves a tenth or more of the core's peak unused. b is packed
// into strips a few vectors wide, and tiles of a pass over one strip while what comes next is fetched.
class StripProduct {
 public:
  static bool in_use();  // on this CPU
  static bool suits(const MatMul& op, Index threads);
  void run(const MatMul& op);

  void forget_weights() { ++generation_; }

 private:
  struct Kept {
    Buffer strips{nullptr, nullptr};
    Index used = -1;  // in which generation
    Index packed = -1;
  };

  Kept* kept_copy(const MatMul& op, Index floats);

  Workspace workspace_;
  std::map<std::tuple<const std::byte*, Index, Index, bool>, Kept> kept_;
  Index kept_bytes_ = 0;
  Index generation_ = 0;
};

}  // namespace vit::cpu
