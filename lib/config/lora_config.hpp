// The `lora` section of the config.
#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "kernels/range.hpp"

namespace vit {

// As PEFT takes them: a list of the ends of names, or one regular expression for whole names.
struct ModuleNames {
  std::vector<std::string> names;
  bool is_regex = false;
};

struct LoraConfig {
  std::optional<Index> r;  // without it there is no LoRA
  std::optional<double> alpha;
  double dropout = 0;
  bool use_rslora = false;
  std::optional<ModuleNames> target_modules;
  std::vector<std::string> modules_to_save;
  std::optional<std::string> init_from;

  double alpha_or_default() const { return alpha.value_or(2 * static_cast<double>(r.value_or(1))); }
  float scale() const {
    const auto rank = static_cast<double>(r.value_or(1));
    return static_cast<float>(alpha_or_default() / (use_rslora ? std::sqrt(rank) : rank));
  }
};

// What a LoRA run has trained, and the model that it belongs to.
struct StoredAdapter {
  std::string folder;  // PEFT's, or a checkpoint
  std::string base;
  Index rank;
  float scale;
  bool merges = true;  // the adapters into the base's weights, or else they go on training
};

}  // namespace vit
