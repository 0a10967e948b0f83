// Text as editors and shells save it.
#pragma once

#include <string>
#include <string_view>

namespace vit {

// Turns UTF-16 and UTF-32 into UTF-8 and every line end into LF, and drops byte-order marks. Bytes of another
// encoding stay as they are. Throws InputError, naming `source`, for what is not text.
std::string decode_text(std::string_view bytes, const std::string& source);

bool is_utf8(std::string_view text);
std::string lower_case(std::string text);

// With control characters, and bytes that are not UTF-8, written as \x1b is, so that a terminal shows them as text.
std::string escape_line(std::string_view text);
std::string escape_lines(std::string_view text);  // line ends stay

// Part of a file, made short and harmless enough to quote in a message.
std::string printable(std::string_view text);

// For a file that is not in the expected format: words such as "a web page", if its first bytes give it away.
// Otherwise they are empty.
std::string recognise(std::string_view start);

}  // namespace vit
