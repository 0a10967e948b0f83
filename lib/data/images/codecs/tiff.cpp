// TIFF, through libtiff.
#include <fmt/format.h>
#include <tiffio.h>

#include <array>
#include <memory>

#include "lib/base/text.hpp"
#include "lib/data/images/decoders.hpp"

namespace vit {
namespace {

// The library's last complaint on this thread.
std::array<char, 256>& last_error() {
  thread_local std::array<char, 256> words{};
  return words;
}

void silence_library() {
  [[maybe_unused]] static const bool done = [] {
    TIFFSetWarningHandler(nullptr);
    TIFFSetErrorHandler([](const char* /*module*/, const char* format, va_list values) {
      std::vsnprintf(last_error().data(), last_error().size(), format, values);
    });
    return true;
  }();
}

}  // namespace

DecodedImage decode_tiff(const Extent& file, Decode depth) {
  silence_library();
  const auto refuse = [&] {
    file.refuse(fmt::format("this TIFF cannot be decoded ({})", printable(last_error().data())));
  };
  // Without "m" it would map the file, and then crash if that is cut short meanwhile.
  const std::unique_ptr<TIFF, decltype(&TIFFClose)> tiff(TIFFOpen(file.file->path().c_str(), "rm"), TIFFClose);
  if (!tiff) refuse();
  std::uint32_t width = 0;
  std::uint32_t height = 0;
  std::uint16_t orientation = ORIENTATION_TOPLEFT;
  TIFFGetField(tiff.get(), TIFFTAG_IMAGEWIDTH, &width);
  TIFFGetField(tiff.get(), TIFFTAG_IMAGELENGTH, &height);
  TIFFGetField(tiff.get(), TIFFTAG_ORIENTATION, &orientation);
  DecodedImage image = image_of(file, width, height);
  image.orientation = std::clamp<int>(orientation, 1, 8);
  if (TIFFGetField(tiff.get(), TIFFTAG_TILEWIDTH, &width) != 0 &&
      TIFFGetField(tiff.get(), TIFFTAG_TILELENGTH, &height) != 0)
    image_of(file, width, height);  // a tile is allocated whole, however small the image is
  if (depth == Decode::header) return image;

  // Alpha is dropped, and not blended, so the library is told that it has been multiplied in already.
  std::uint16_t extras = 0;
  std::uint16_t* kinds = nullptr;
  const std::uint16_t multiplied = EXTRASAMPLE_ASSOCALPHA;
  if (TIFFGetField(tiff.get(), TIFFTAG_EXTRASAMPLES, &extras, &kinds) != 0 && extras == 1)
    TIFFSetField(tiff.get(), TIFFTAG_EXTRASAMPLES, 1, &multiplied);
  std::vector<std::uint32_t> raster(image.width * image.height);
  if (TIFFReadRGBAImageOriented(tiff.get(), image.width, image.height, raster.data(), orientation, 1) == 0) refuse();
  image.bytes.reserve(3 * raster.size());
  for (const std::uint32_t pixel : raster) {
    for (const unsigned shift : {0U, 8U, 16U}) image.bytes.push_back(static_cast<std::uint8_t>(pixel >> shift));
  }
  return image;
}

}  // namespace vit
