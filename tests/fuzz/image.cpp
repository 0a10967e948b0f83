// Image files, and the EXIF block that they may hold.
#include "lib/data/images/image.hpp"

#include <array>

#include "lib/data/images/decoders.hpp"
#include "tests/fuzz/target.hpp"
#include "tests/support/helpers.hpp"

namespace vit::fuzz {

using namespace std::string_literals;

std::vector<std::string> seeds() {
  std::vector<std::string> inputs{"II*\0\x08\0\0\0\1\0\x12\1\3\0\1\0\0\0\6\0\0\0"s,
                                  "MM\0*\0\0\0\x08\0\1\1\x12\0\4\0\0\0\1\0\0\0\3"s};
  for (const std::string name : {"turned_5.jpg", "turned_6.jpg", "turned_7.png", "progressive.jpg", "cmyk.jpg",
                                 "palette.png", "formats/interlaced.gif", "formats/palette.bmp", "formats/grey.pgm",
                                 "formats/lzw_turned.tif", "formats/lossy_turned.webp"}) {
    inputs.push_back(read_text(VIT_SOURCE_DIR "/tests/data/images/" + name, 1 << 16));
  }
  return inputs;
}

void try_input(const std::string& bytes) {
  if (bytes.starts_with("II") || bytes.starts_with("MM")) {
    const int orientation = orientation_in(bytes, bytes);
    require(orientation >= 1 && orientation <= 8, "an orientation is one of the eight");
    if (bytes.size() < 64) return;  // which is too short for a TIFF
  }
  static const test::TempFolder folder;
  const std::string path = folder.write("input", bytes);
  try {
    const DecodedImage header = decode_image(Extent::open(path), Decode::header);
    if (header.width * header.height > 1 << 18) return;  // which would only be slow
    std::array<std::uint8_t, Index{3} * 7 * 7> pixels{};
    load_image(Extent::open(path), {7, Resample::bicubic, 0.8, CropMode::center, true}, {}, pixels.data());
  } catch (const InputError& error) {
    require(std::string(error.what()).starts_with(path), "a refusal names the file: "s + error.what());
    throw;
  }
}

}  // namespace vit::fuzz
