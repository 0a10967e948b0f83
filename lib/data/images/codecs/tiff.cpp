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

// The library would give such an image the wrong colours.
const char* misread_kind(TIFF* tiff) {
  const auto field = [&](std::uint32_t tag) {
    std::uint16_t value = 0;
    TIFFGetFieldDefaulted(tiff, tag, &value);
    return value;
  };
  const int colours = field(TIFFTAG_PHOTOMETRIC);
  const int samples = field(TIFFTAG_SAMPLESPERPIXEL);
  if (field(TIFFTAG_SAMPLEFORMAT) != SAMPLEFORMAT_UINT) return "signed or floating-point samples";
  if (colours > PHOTOMETRIC_YCBCR) return "a colour space such as Lab";
  if (colours < PHOTOMETRIC_RGB && samples > (colours == PHOTOMETRIC_MINISBLACK ? 2 : 1)) return "several grey bands";
  return nullptr;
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
  const bool has_orientation = TIFFGetField(tiff.get(), TIFFTAG_ORIENTATION, &orientation) != 0;
  DecodedImage image = image_of(file, width, height);
  std::uint32_t xmp_bytes = 0;
  const char* xmp = nullptr;
  TIFFGetField(tiff.get(), TIFFTAG_XMLPACKET, &xmp_bytes, &xmp);
  image.orientation = has_orientation ? std::clamp<int>(orientation, 1, 8) : orientation_in({}, {xmp, xmp_bytes});
  if (TIFFGetField(tiff.get(), TIFFTAG_TILEWIDTH, &width) != 0 &&
      TIFFGetField(tiff.get(), TIFFTAG_TILELENGTH, &height) != 0)
    image_of(file, width, height);  // a tile is allocated whole, however small the image is
  if (const char* kind = misread_kind(tiff.get()))
    file.refuse(fmt::format("this TIFF has {}, which is not read", kind));
  if (depth == Decode::header) return image;

  // Alpha is dropped, and not blended, so the library is told that it has been multiplied in already.
  std::uint16_t extras = 0;
  std::uint16_t* kinds = nullptr;
  TIFFGetField(tiff.get(), TIFFTAG_EXTRASAMPLES, &extras, &kinds);
  const bool is_multiplied = extras > 0 && kinds[0] == EXTRASAMPLE_ASSOCALPHA;
  const std::vector<std::uint16_t> multiplied(extras, EXTRASAMPLE_ASSOCALPHA);
  if (extras > 0) TIFFSetField(tiff.get(), TIFFTAG_EXTRASAMPLES, extras, multiplied.data());
  std::vector<std::uint32_t> raster(image.width * image.height);
  if (TIFFReadRGBAImageOriented(tiff.get(), image.width, image.height, raster.data(), orientation, 1) == 0) refuse();
  image.bytes.reserve(3 * raster.size());
  for (const std::uint32_t pixel : raster) {
    const std::uint32_t alpha = is_multiplied ? TIFFGetA(pixel) : 255;  // which is divided out, as in Pillow
    for (const std::uint32_t value : {TIFFGetR(pixel), TIFFGetG(pixel), TIFFGetB(pixel)})
      image.bytes.push_back(alpha == 0 ? 0 : std::min(value * 255 / alpha, 255U));
  }
  return image;
}

}  // namespace vit
