#pragma once

#include <fmt/format.h>

#include "kernels/ops.hpp"
#include "lib/base/error.hpp"
#include "lib/config/config.hpp"

namespace vit {

// For a family whose MLP has no gate.
inline void require_gelu(const Config& config) {
  if (config.model.hidden_act != Activation::silu) return;
  throw InputError(fmt::format("{}, but must be gelu or gelu_pytorch_tanh when {}", config.quote("model.hidden_act"),
                               config.quote("model.type")));
}

inline GeluForm gelu_form(const ModelConfig& model) {
  return model.hidden_act == Activation::gelu ? GeluForm::erf : GeluForm::tanh;
}

}  // namespace vit
