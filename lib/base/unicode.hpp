// Text that looks the same and has other bytes. Text that is not UTF-8 stays as it is.
#pragma once

#include <string>

namespace vit {

// Unicode's NFC, in which a letter and its accent are one character. macOS stores them as two in file names.
std::string composed(const std::string& text);

// Unicode's NFKC in lower case, which also makes full-width letters and ligatures plain.
std::string folded(const std::string& text);

}  // namespace vit
