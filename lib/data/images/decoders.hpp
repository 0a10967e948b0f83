// JPEG through libjpeg-turbo, and PNG through libpng.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "lib/base/extent.hpp"

namespace vit {

struct DecodedImage {
  Index width = 0;
  Index height = 0;
  int orientation = 1;              // EXIF's, from 1 to 8
  std::vector<std::uint8_t> bytes;  // [y, x, red green blue], as stored
};

enum class Decode : std::uint8_t { header, pixels };

// Throws InputError.
DecodedImage decode_image(const Extent& file, Decode depth);

// `exif` starts at its TIFF header. A damaged one gives 1, which is upright.
int exif_orientation(std::string_view exif);

}  // namespace vit
