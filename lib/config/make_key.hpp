// For the files that define config keys.
#pragma once

#include "lib/config/keys.hpp"
#include "lib/config/schema.hpp"

namespace vit {

// These bounds are far above real use, and keep products of sizes within 64 bits.
inline constexpr values::Whole kSize{1, Index{1} << 20U};
inline constexpr values::Real kPositive{.least = 0, .excludes_least = true};
inline constexpr values::Real kFraction{.least = 0, .most = 1, .excludes_most = true};

// `field` takes a Config, const or not, and returns a reference to the key's value in it.
template <class Field, class Type>
Key make_key(const char* name, Field field, const Type& type) {
  return {name, [=](Config& config, const Setting& setting) { field(config) = type.parse(setting); },
          [=](const Config& config) { return type.show(field(config)); }, schema(type)};
}

// The key model.<field>, which a family keeps in a struct of its own.
#define FAMILY_KEY(Options, field, ...)                                                                     \
  make_key(                                                                                                 \
      "model." #field, [](const Config& config) -> auto& { return config.model.options<Options>().field; }, \
      __VA_ARGS__)

}  // namespace vit
