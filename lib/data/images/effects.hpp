// RandAugment's operations, with Pillow's arithmetic. docs/recipes.md lists their ranges.
#pragma once

#include <cstdint>

#include "kernels/range.hpp"

namespace vit {

// These numbers are part of a run's result.
enum class Effect : std::uint8_t {
  auto_contrast,
  equalize,
  invert,
  posterize,
  solarize,
  solarize_add,
  colour,
  contrast,
  brightness,
  sharpness,
  rotate,
  shear_x,
  shear_y,
  translate_x,
  translate_y,
};
inline constexpr Index kEffects = static_cast<Index>(Effect::translate_y) + 1;

// Changes [channel, y, x] in place. `level` goes from -1 to 1, and its sign counts from `colour` on.
void apply_effect(Effect effect, double level, Index size, std::uint8_t* pixels);

}  // namespace vit
