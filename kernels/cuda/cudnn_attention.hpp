#pragma once

#include <memory>
#include <optional>
#include <string>

#include "kernels/cuda/heads.hpp"
#include "kernels/cuda/launcher.hpp"

namespace vit::cuda {

// One call of cuDNN's fused attention, forward or backward, with masks of ours for dropout, windows and documents.
class CudnnAttention : public Interface {
 public:
  // Builds the plan for a shape the first time, which takes about a second.
  virtual std::optional<Refusal> prepare(const AttentionHeads& op) = 0;
  virtual void run(const AttentionHeads& op) = 0;
};

// These are only for a cuDNN that has been loaded.
std::unique_ptr<CudnnAttention> make_cudnn_attention(Launcher& launcher, bool deterministic);
std::string cudnn_name();  // with its version

}  // namespace vit::cuda
