#pragma once

#include <algorithm>
#include <bit>
#include <optional>
#include <vector>

#include "kernels/cuda/runtime.hpp"

namespace vit::cuda {

// Scratch memory that the operations of one stream share. Its contents last until the next operation.
class Workspace {
 public:
  explicit Workspace(Index most_bytes) : most_bytes_(most_bytes) {}

  // What an operation should cut itself to. It is settled when first asked for, by which time the model has its memory.
  Index limit() {
    if (!limit_) limit_ = static_cast<Index>(std::bit_floor<std::uint64_t>(std::min(most_bytes_, free_bytes() / 3)));
    return *limit_;
  }

  // A smaller buffer stays, because a recorded step may still point to it. Sizes double, which bounds their sum.
  std::byte* take(Index bytes) {
    if (bytes > bytes_) {
      const auto doubled = static_cast<Index>(std::bit_ceil<std::uint64_t>(bytes));
      bytes_ = std::max(bytes, std::min(doubled, limit()));
      buffers_.push_back(allocate(bytes_));
    }
    return buffers_.back().get();
  }

  // Gives memory to those of these shapes that are not empty, and returns `more_bytes` after them.
  std::byte* take(std::initializer_list<Tensor*> shapes, Index more_bytes = 0) {
    for (const Tensor* shape : shapes) more_bytes += round_up(shape->bytes(), kAlignment);
    std::byte* memory = take(more_bytes);
    for (Tensor* shape : shapes) {
      if (shape->size() > 0) shape->data = memory;
      memory += round_up(shape->bytes(), kAlignment);
    }
    return memory;
  }

 private:
  Index most_bytes_;
  std::optional<Index> limit_;
  std::vector<Buffer> buffers_;
  Index bytes_ = -1;  // of the last
};

}  // namespace vit::cuda
