#pragma once

#include "lib/parallel/matmul_plan.hpp"

namespace vit {

// What a matmul whose operands are kept whole, as a convolution's are, costs one rank in f32.
struct MatmulCost {
  // `x_rows` and `y_rows` are the whole batch's. The weight's gradient is summed over the data axes too.
  MatmulCost(const Place& place, const MatmulPlan& plan, const Rows& x_rows, const Rows& y_rows, bool bias);

  double flops;  // of Y, and as many again for each of dX and dW
  double parameter_bytes;
  double activation_bytes;  // X and Y

  // What rings would send for each sum.
  double y_sent;
  double dx_sent;
  double dw_sent;
};

}  // namespace vit
