// PBM, PGM and PPM, as text or binary. Leptonica misreads those whose maximum is not 255.
#include <charconv>
#include <cmath>

#include "lib/data/images/decoders.hpp"

namespace vit {
namespace {

// Removes a number from the start of `text`, with the spaces and comments before it.
Index take_number(std::string_view& text, const Extent& file, std::size_t most_digits = 9) {
  for (text.remove_prefix(std::min(text.find_first_not_of(" \t\r\n"), text.size())); text.starts_with('#');) {
    text.remove_prefix(std::min(text.find_first_of("\r\n"), text.size()));
    text.remove_prefix(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
  }
  unsigned number = 0;
  const std::string_view digits = text.substr(0, most_digits);
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error != std::errc{}) file.refuse("this Netpbm image is damaged or cut short");
  text.remove_prefix(end - text.data());
  return number;
}

}  // namespace

DecodedImage decode_netpbm(const Extent& file) {
  const std::string bytes = whole_file(file);
  std::string_view rest = std::string_view(bytes).substr(2);
  const bool is_text = bytes[1] <= '3';
  const bool has_bits = bytes[1] == '1' || bytes[1] == '4';
  const Index channels = bytes[1] == '3' || bytes[1] == '6' ? 3 : 1;
  const Index width = take_number(rest, file);
  DecodedImage image = image_of(file, width, take_number(rest, file));
  const Index most = has_bits ? 1 : take_number(rest, file);
  if (most < 1 || most > 65535) file.refuse("this Netpbm image's maximum is not between 1 and 65,535");

  const Index row_bytes = has_bits ? ceil_div(width, 8) : width * channels * (most > 255 ? 2 : 1);
  if (!is_text && std::ssize(rest) <= row_bytes * image.height) file.refuse("the file is cut short");
  const auto sample = [&](Index y, Index i) -> Index {
    const auto byte = [&](Index at) { return static_cast<std::uint8_t>(rest[1 + y * row_bytes + at]); };
    if (is_text) return take_number(rest, file, has_bits ? 1 : 9);
    if (has_bits) return (byte(i / 8) >> (7 - i % 8)) & 1U;
    return most > 255 ? 256 * byte(2 * i) + byte(2 * i + 1) : byte(i);
  };
  const bool keeps_top_byte = channels == 1 && most > 255;  // as with a PNG
  for (Index y = 0; y < image.height; ++y) {
    for (Index i = 0; i < width * channels; ++i) {
      const double share = static_cast<double>(std::min(sample(y, i), most)) / static_cast<double>(most);
      const auto value = keeps_top_byte ? std::lrint(share * 65535) / 256 : std::lrint(share * 255);
      image.bytes.insert(image.bytes.end(), 3 / channels, static_cast<std::uint8_t>(has_bits ? 255 - value : value));
    }
  }
  return image;
}

}  // namespace vit
