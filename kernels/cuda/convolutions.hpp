#pragma once

#include <functional>
#include <optional>

#include "kernels/cuda/launcher.hpp"

namespace vit::cuda {

// Convolutions on cuDNN, of tensors that are not empty. For one that cuDNN turns down, it returns why, and leaves the
// operands untouched.
using Convolutions = std::function<std::optional<Refusal>(const Convolve&)>;

// Only for a cuDNN that has been loaded.
Convolutions make_convolutions(Launcher& launcher, bool tf32);

}  // namespace vit::cuda
