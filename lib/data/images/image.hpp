// JPEG and PNG files as the model's pixels. They are those of Pillow's exif_transpose, convert("RGB") and resize.
#pragma once

#include <cstdint>

#include "lib/base/extent.hpp"
#include "lib/config/config.hpp"

namespace vit {

// Fills [channel, y, x] with the whole image, upright and stretched to `size` x `size`. The file's content gives its
// format, and its name does not. Throws InputError, naming the file. Safe from several threads.
void load_image(const Extent& file, Index size, Resample resample, std::uint8_t* pixels);

// Finds most of what `load_image` would refuse, from the file's two ends.
void check_image(const Extent& file);

// From [channel, y, x] to the same.
void resize_image(const std::uint8_t* from, Index from_size, Index size, Resample resample, std::uint8_t* pixels);

}  // namespace vit
