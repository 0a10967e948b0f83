#pragma once

#include <array>

#include "kernels/tensor.hpp"

namespace vit::cpu {

// Asks for the rows of some tensors ahead of their use, which the hardware cannot foresee when they are far apart.
// A burst of requests stalls a core or is dropped, so a kernel takes one small step at a time in its inner loop.
// That loop keeps a copy in registers, which is why the tensors are outside and nothing here may become a call.
class Prefetcher {
 public:
  using Tensors = std::array<Tensor, 8>;

  // Uses `wanted` up, row by row.
  explicit Prefetcher(Tensors& wanted) : tensor_(wanted.data()), last_(&wanted.back()) { start_row(); }

  [[gnu::always_inline]] void step() {
    __builtin_prefetch(at_, 0, 2);
    __builtin_prefetch(at_ + kLine, 0, 2);
    at_ += advance_;
    if (at_ >= row_end_) [[unlikely]]
      start_row();
  }

 private:
  static constexpr Index kLine = 64;

  [[gnu::always_inline]] void start_row() {
    while (tensor_->rows == 0 && tensor_ != last_) ++tensor_;
    if (tensor_->rows == 0) {  // From now on it asks for the list itself, which costs less than a test in each step.
      at_ = reinterpret_cast<const std::byte*>(last_ - 3);
      row_end_ = at_ + 1;
      advance_ = 0;
      return;
    }
    const Index size = size_of(tensor_->dtype);
    at_ = tensor_->data;
    row_end_ = at_ + tensor_->cols * size;
    tensor_->data += tensor_->stride * size;
    --tensor_->rows;
  }

  Tensor* tensor_;
  const Tensor* last_;
  const std::byte* at_ = nullptr;
  const std::byte* row_end_ = nullptr;
  Index advance_ = 2 * kLine;
};

}  // namespace vit::cpu
