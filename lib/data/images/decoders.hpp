// Image files to pixels, each format through its own library.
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

// The file's content gives its format. An animation gives its first frame. A JPEG's sides are divided by `shrink`,
// which is 1, 2, 4 or 8, and rounded up. Throws InputError.
DecodedImage decode_image(const Extent& file, Decode depth, int shrink = 1);

inline constexpr Index kSignatureBytes = 32;
bool is_image(std::string_view start);  // of a file
bool is_jpeg(std::string_view start);

// As Pillow finds it: by an EXIF block's tag, or else by XMP's. Without either it is 1, which is upright.
int orientation_in(std::string_view exif, std::string_view xmp);

// ---- For the files in codecs/

DecodedImage decode_jpeg(const Extent& file, Decode depth, int shrink);
DecodedImage decode_png(const Extent& file, Decode depth);
DecodedImage decode_gif(const Extent& file, Decode depth);
DecodedImage decode_tiff(const Extent& file, Decode depth);
DecodedImage decode_webp(const Extent& file, Decode depth);
DecodedImage decode_bmp(const Extent& file);
DecodedImage decode_netpbm(const Extent& file);

DecodedImage image_of(const Extent& file, Index width, Index height);  // without bytes; refuses one over the limit
std::string whole_file(const Extent& file);                            // likewise

}  // namespace vit
