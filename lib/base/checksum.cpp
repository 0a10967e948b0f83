#include "lib/base/checksum.hpp"

#include <fmt/format.h>
#include <xxhash.h>

#include <charconv>
#include <stdexcept>

namespace vit {

Checksum checksum(std::span<const std::byte> bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

std::string to_hex(Checksum value) { return fmt::format("{:016x}", value); }

Checksum from_hex(const std::string& text) {
  Checksum value = 0;
  std::from_chars(text.data(), text.data() + text.size(), value, 16);
  if (to_hex(value) != text) throw std::invalid_argument("a checksum is not 16 hexadecimal digits");
  return value;
}

}  // namespace vit
