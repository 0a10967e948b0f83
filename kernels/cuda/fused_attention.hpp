#pragma once

#include <functional>
#include <optional>
#include <string>

#include "kernels/cuda/heads.hpp"
#include "kernels/cuda/launcher.hpp"

namespace vit::cuda {

// Attention in 16 bits on cuDNN's fused kernels. It returns why, for one that they do not take.
using FusedAttention = std::function<std::optional<Refusal>(const AttentionHeads&)>;

// These are only for a cuDNN that has been loaded.
FusedAttention make_fused_attention(Launcher& launcher);
std::string cudnn_name();  // with its version

}  // namespace vit::cuda
