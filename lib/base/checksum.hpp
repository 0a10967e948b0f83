#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace vit {

using Checksum = std::uint64_t;

// XXH3, in 64 bits. Checkpoints hold its results, so it can never change.
Checksum checksum(std::span<const std::byte> bytes);

inline Checksum checksum(std::string_view text) { return checksum(std::as_bytes(std::span(text))); }

// As 16 digits. Any other text throws std::invalid_argument.
std::string to_hex(Checksum value);
Checksum from_hex(const std::string& text);

}  // namespace vit
