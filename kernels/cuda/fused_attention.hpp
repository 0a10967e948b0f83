#pragma once

#include "kernels/cuda/cudnn_attention.hpp"

namespace vit::cuda {

// Attention in 16 bits on cuDNN's fused kernels, in memory that is linear in the length. It is one call if the
// workspace allows, or else a call for each run of tasks, or for each tile of one task's queries and keys.
class FusedAttention {
 public:
  FusedAttention(Launcher& launcher, const CudaOptions& options)
      : launcher_(launcher),
        deterministic_(options.deterministic),
        cudnn_(make_cudnn_attention(launcher, options.deterministic)),
        sums_(options.most_workspace) {}

  // Returns why, with nothing written, if cuDNN does not take it.
  std::optional<Refusal> run(const AttentionHeads& op);

 private:
  Index bytes_for_scores(const AttentionHeads& op, Index queries, Index keys) const;
  std::optional<Refusal> run_in_tiles(const AttentionHeads& op, Index side);

  Launcher& launcher_;
  bool deterministic_;
  std::unique_ptr<CudnnAttention> cudnn_;
  Workspace sums_;  // of the tiles, which outlast a call
};

}  // namespace vit::cuda
