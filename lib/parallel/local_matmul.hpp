#pragma once

#include <optional>

#include "lib/parallel/context.hpp"

namespace vit {

// One rank's part of X W, dY W' or X' dY. With a window, that is a convolution or one of its gradients.
void multiply(Context& context, const MatMul& matmul, const std::optional<ConvGeometry>& window);

}  // namespace vit
