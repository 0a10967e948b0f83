#include "lib/base/checksum.hpp"

#include <xxhash.h>

namespace vit {

Checksum checksum(std::span<const std::byte> bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

}  // namespace vit
