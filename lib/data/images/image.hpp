// Images as the model's pixels. They are those of Pillow's exif_transpose, convert("RGB"), resize and crop.
#pragma once

#include <cstdint>
#include <functional>

#include "lib/base/extent.hpp"
#include "lib/config/config.hpp"

namespace vit {

struct Box {
  Range y;
  Range x;
};

// How a whole image becomes a square: it is resized to `size` / `crop_pct`, and then its centre is cut out.
struct Resize {
  Index size;
  Resample resample = Resample::bilinear;
  double crop_pct = 1;
  CropMode mode = CropMode::squash;  // whether both sides get that length, or the shorter one does
  bool draft = false;                // a JPEG may be decoded at a smaller scale that still has enough pixels

  static Resize of(const Config& config) {
    const DataConfig& data = config.data;
    return {config.model.image_size, data.resample, data.crop_pct, data.crop_mode, data.jpeg_draft};
  }

  Index before_crop() const;
};

// Picks the part of an upright image that is stretched to the square, in place of its centre. It may be empty.
using ChooseBox = std::function<Box(Index width, Index height)>;

// Fills [channel, y, x]. Throws InputError, naming the file. Safe from several threads.
void load_image(const Extent& file, const Resize& resize, const ChooseBox& choose, std::uint8_t* pixels);

// From a square [channel, y, x] to the same.
void resize_image(const std::uint8_t* from, Index from_size, const Resize& resize, const ChooseBox& choose,
                  std::uint8_t* pixels);

// Throws what `load_image` would. A quick check finds most of that, from the file's two ends.
enum class Check : std::uint8_t { quick, thorough };
void check_image(const Extent& file, Check check);

}  // namespace vit
