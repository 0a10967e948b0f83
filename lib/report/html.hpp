// Markup is a type of its own, and every string that goes into it is escaped. So users' text stays text.
#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>
#include <type_traits>

#include "lib/base/text.hpp"

namespace vit::report {

struct Html {
  std::string markup;

  void operator+=(const Html& more) { markup += more.markup; }
};

// For an element's content or a double-quoted attribute.
inline std::string as_markup(std::string_view text) {
  const bool utf8 = is_utf8(text);
  std::string markup;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    if (byte < ' ' || byte == 0x7F || (byte > 0x7F && !utf8)) {
      markup += fmt::format("\\x{:02x}", byte);
    } else {
      markup += std::string_view("<>&\"").find(letter) != std::string_view::npos ? fmt::format("&#{};", byte)
                                                                                 : std::string{letter};
    }
  }
  return markup;
}

inline std::string as_markup(const Html& html) { return html.markup; }

template <class Number>
requires std::is_arithmetic_v<Number> Number as_markup(Number number) { return number; }

template <class Value>
using Markup = decltype(as_markup(std::declval<const Value&>()));

// As fmt::format, with a pattern that is markup.
template <class... Values>
Html html(fmt::format_string<Markup<Values>...> pattern, const Values&... values) {
  return {fmt::format(pattern, as_markup(values)...)};
}

}  // namespace vit::report
