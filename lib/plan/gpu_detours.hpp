// What the GPU backend does beyond an operation's own work, where a library does not take it as it is.
#pragma once

#include "kernels/ops.hpp"

namespace vit {

struct Detour {
  double bytes = 0;  // that further passes move
  int launches = 0;
  bool batched_attention = false;  // in 16 bits, whose FLOPs then run as plain matmuls
};

Detour gpu_detour(const Op& op);

}  // namespace vit
