#pragma once

#include "kernels/ops.hpp"

namespace vit {

// What an operation has to do, whichever backend does it.
struct Work {
  const char* name;
  double flops = 0;  // of its matmuls, at two for a multiply-add; what a kernel computes again is not counted
  double bytes = 0;  // of its operands, read or written once each
};

Work work_of(const Op& op);

}  // namespace vit
