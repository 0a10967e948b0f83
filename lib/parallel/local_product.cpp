#include "lib/parallel/local_product.hpp"

namespace vit {
namespace {

Tensor widened(Context& context, const Tensor& operand) {
  if (operand.dtype == DType::f32) return operand;
  const Tensor wide = context.scratch().take(operand.rows, operand.cols, DType::f32);
  context.run(Copy{.from = operand, .to = wide});
  return wide;
}

}  // namespace

void multiply(Context& context, const MatMul& product, const std::optional<Sliding>& window) {
  if (!window) return context.run(product);
  assert(product.out.dtype == DType::f32 && (product.transpose_a || !product.accumulate));
  if (product.transpose_a && !product.accumulate) context.run(Zero{product.out});  // a convolution always adds to dW
  using enum Convolve::Result;
  const Arena::Scope scope(context.scratch());
  const Tensor a = widened(context, product.a);
  const Tensor b = widened(context, product.b);
  Convolve op = product.transpose_a   ? Convolve{.result = dw, .x = a, .w = product.out, .y = b}
                : product.transpose_b ? Convolve{.result = dx, .x = product.out, .w = b, .y = a}
                                      : Convolve{.result = y, .x = a, .w = b, .y = product.out, .bias = product.bias};
  op.window = *window;
  op.rounded = context.compute != DType::f32;
  context.run(op);
  if (product.b_sums.given()) context.run(ColumnSum{product.b, product.b_sums});
  run_epilogue(product.epilogue, product.out, [&](const Op& epilogue) { context.run(epilogue); });
}

}  // namespace vit
