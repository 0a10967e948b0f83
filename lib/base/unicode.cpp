#include "lib/base/unicode.hpp"

#include <utf8proc.h>

#include <cstdlib>
#include <memory>

namespace vit {
namespace {

std::string mapped(const std::string& text, utf8proc_uint8_t* (*map)(const utf8proc_uint8_t*)) {
  const std::unique_ptr<void, void (*)(void*)> result(map(reinterpret_cast<const utf8proc_uint8_t*>(text.c_str())),
                                                      std::free);
  return result ? static_cast<const char*>(result.get()) : text;
}

}  // namespace

std::string composed(const std::string& text) { return mapped(text, utf8proc_NFC); }
std::string folded(const std::string& text) { return mapped(text, utf8proc_NFKC_Casefold); }

}  // namespace vit
