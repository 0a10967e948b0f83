// BMP, through Leptonica.
#include <leptonica/allheaders.h>

#include <array>
#include <cstring>
#include <memory>
#include <span>

#include "lib/data/images/decoders.hpp"

namespace vit {
namespace {

// A little-endian field of a BMP's header.
template <class Number>
Index field(const std::string& bmp, std::size_t at) {
  Number value = 0;
  if (bmp.size() >= at + sizeof value) std::memcpy(&value, &bmp[at], sizeof value);
  return value;
}

// Leptonica refuses any byte after the pixels, where Photoshop writes two and counts them in the header. It would take
// 16-bit colour for grey.
PIX* read_bmp(std::string bmp) {
  const Index bits = field<std::uint16_t>(bmp, 28);
  if (bits == 16 || bits > 32) return nullptr;
  const Index row_bytes = 4 * ceil_div(std::clamp<Index>(field<std::int32_t>(bmp, 18), 0, 1 << 20) * bits, 32);
  const Index end = field<std::uint32_t>(bmp, 10) + row_bytes * std::abs(field<std::int32_t>(bmp, 22));
  if (bmp.size() > 38) bmp.replace(34, 4, 4, '\0');  // the pixels' size, which is optional
  return pixReadMemBmp(reinterpret_cast<const std::uint8_t*>(bmp.data()), std::min(end, std::ssize(bmp)));
}

}  // namespace

DecodedImage decode_bmp(const Extent& file) {
  [[maybe_unused]] static const int silenced = setMsgSeverity(L_SEVERITY_NONE);
  const auto destroy = [](PIX* pix) { pixDestroy(&pix); };
  using Pix = std::unique_ptr<PIX, decltype(destroy)>;
  const std::string text = whole_file(file);
  const Pix stored(read_bmp(text));  // which checks its size against the file's
  if (!stored) file.refuse("this BMP is damaged, or has compression, bit masks or 16-bit colour, which is not read");

  DecodedImage image = image_of(file, pixGetWidth(stored.get()), pixGetHeight(stored.get()));
  const Pix colours(pixConvertTo32(stored.get()));
  if (!colours) file.refuse("this BMP's colours cannot be decoded");
  std::array shifts{24U, 16U, 8U};
  if (field<std::uint16_t>(text, 28) == 32 && LIBLEPT_MINOR_VERSION < 83)
    std::swap(shifts[0], shifts[2]);  // those versions leave blue first
  image.bytes.reserve(3 * image.width * image.height);
  for (const std::uint32_t pixel : std::span(pixGetData(colours.get()), image.width * image.height)) {
    for (const unsigned shift : shifts) image.bytes.push_back(static_cast<std::uint8_t>(pixel >> shift));
  }
  return image;
}

}  // namespace vit
