#include "lib/data/images/decoders.hpp"

#include <fmt/format.h>
#include <array>

#include "lib/base/text.hpp"
#include "lib/base/units.hpp"

namespace vit {
namespace {

using namespace std::string_view_literals;

constexpr Index kMostPixels = Index{1} << 27U;  // 384 MiB when decoded
constexpr Index kLongestSide = 65535;

bool is_png(std::string_view start) { return start.starts_with("\x89PNG"); }
bool is_gif(std::string_view start) { return start.starts_with("GIF87a") || start.starts_with("GIF89a"); }
bool is_webp(std::string_view start) { return start.starts_with("RIFF") && start.find("WEBP", 8) == 8; }

bool is_tiff(std::string_view start) {
  return std::ranges::any_of(std::array{"II*\0"sv, "MM\0*"sv, "II+\0"sv, "MM\0+"sv},
                             [&](std::string_view sign) { return start.starts_with(sign); });
}

// Two letters would match too much, so BMP's short second header and Netpbm's space count too.
bool is_bmp(std::string_view start) { return start.starts_with("BM") && start.find("\0\0\0"sv, 15) == 15; }
bool is_netpbm(std::string_view start) {
  return start.starts_with('P') && start.find_first_of("123456") == 1 && start.find_first_of(" \t\r\n") == 2;
}

}  // namespace

bool is_jpeg(std::string_view start) { return start.starts_with("\xFF\xD8\xFF"); }

bool is_image(std::string_view start) {
  return is_jpeg(start) || is_png(start) || is_gif(start) || is_webp(start) || is_tiff(start) || is_bmp(start) ||
         is_netpbm(start);
}

DecodedImage decode_image(const Extent& file, Decode depth, int shrink) {
  const std::string start = file.text({0, 512});
  if (is_jpeg(start)) return decode_jpeg(file, depth, shrink);
  if (is_png(start)) return decode_png(file, depth);
  if (is_gif(start)) return decode_gif(file, depth);
  if (is_webp(start)) return decode_webp(file, depth);
  if (is_tiff(start)) return decode_tiff(file, depth);
  if (is_bmp(start)) return decode_bmp(file);
  if (is_netpbm(start)) return decode_netpbm(file);
  const std::string kind = start.empty()             ? "an empty file"
                           : start.find("ftyp") == 4 ? "HEIC, AVIF or a video"
                                                     : recognise(start);
  file.refuse("this is not a JPEG, PNG, BMP, GIF, TIFF or WebP image" + (kind.empty() ? "" : " but " + kind));
}

DecodedImage image_of(const Extent& file, Index width, Index height) {
  if (std::max(width, height) > kLongestSide || width * height > kMostPixels) {
    file.refuse(fmt::format("the image is {} x {} pixels, which is over the limit of {} in all or {} a side", width,
                            height, format_count(kMostPixels), format_count(kLongestSide)));
  }
  if (width < 1 || height < 1) file.refuse("the image has no pixels");
  return {width, height};
}

std::string whole_file(const Extent& file) {
  constexpr Index kLargest = Index{256} << 20U;
  if (file.size() > kLargest) file.refuse("a file of this format is over the limit of " + format_bytes(kLargest));
  return file.text({0, file.size()});
}

// EXIF's header has the byte order, and where a table starts. That has a count, and then entries of 12 bytes.
int orientation_in(std::string_view exif, std::string_view xmp) {
  constexpr Index kOrientationTag = 0x0112;
  constexpr Index kLongType = 4;  // the standard asks for a short
  if (exif.starts_with("Exif\0\0"sv)) exif.remove_prefix(6);
  const bool big_endian = exif.starts_with("MM");
  if (!big_endian && !exif.starts_with("II")) exif = {};
  const auto number = [&](Index at, Index bytes) {
    Index value = 0;
    for (Index i = 0; i < bytes && at + bytes <= std::ssize(exif); ++i)
      value = value * 256 + static_cast<std::uint8_t>(exif[at + (big_endian ? i : bytes - 1 - i)]);
    return value;
  };
  const Index table = number(4, 4);
  for (Index i = 0; i < number(table, 2); ++i) {
    const Index entry = table + 2 + 12 * i;
    if (number(entry, 2) != kOrientationTag) continue;
    const Index value = number(entry + 8, number(entry + 2, 2) == kLongType ? 4 : 2);
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  for (const std::string_view tag : {"tiff:Orientation=\""sv, "tiff:Orientation>"sv}) {
    const std::size_t at = xmp.find(tag);
    if (at < xmp.size() && xmp.find_first_of("12345678", at) == at + tag.size()) return xmp[at + tag.size()] - '0';
  }
  return 1;
}

}  // namespace vit
