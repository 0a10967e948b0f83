#include "lib/parallel/local_matmul.hpp"

namespace vit {
namespace {

Tensor widened(Context& context, const Tensor& operand) {
  if (context.backend.convolves(operand.dtype)) return operand;
  const Tensor wide = context.scratch().take(operand.rows, operand.cols, DType::f32);
  context.run(Copy{.from = operand, .to = wide});
  return wide;
}

}  // namespace

void multiply(Context& context, const MatMul& matmul, const std::optional<ConvGeometry>& window) {
  if (!window) return context.run(matmul);
  assert(matmul.transpose_a || !matmul.accumulate);
  if (matmul.transpose_a && !matmul.accumulate) context.run(Zero{matmul.out});  // a convolution always adds to dW
  using enum Convolve::Result;
  const Arena::Scope scope(context.scratch());
  const Tensor a = widened(context, matmul.a);
  const Tensor b = widened(context, matmul.b);
  Convolve op = matmul.transpose_a   ? Convolve{.result = dw, .x = a, .w = matmul.out, .y = b}
                : matmul.transpose_b ? Convolve{.result = dx, .x = matmul.out, .w = b, .y = a}
                                     : Convolve{.result = y, .x = a, .w = b, .y = matmul.out, .bias = matmul.bias};
  op.window = *window;
  context.run(op);
  if (matmul.b_sums.given()) context.run(ColumnSum{matmul.b, matmul.b_sums});
  run_epilogue(matmul.epilogue, matmul.out, [&](const Op& epilogue) { context.run(epilogue); });
}

}  // namespace vit
