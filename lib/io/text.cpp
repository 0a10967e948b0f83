#include "lib/io/text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <cstdint>

#include "lib/io/error.hpp"

namespace vit {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

struct Encoding {
  std::size_t width;  // of a code unit
  bool big_endian;

  std::uint32_t unit(std::string_view bytes, std::size_t at) const {
    std::uint32_t value = 0;
    for (std::size_t i = 0; i < width; ++i)
      value = value << 8U | static_cast<unsigned char>(bytes[at + (big_endian ? i : width - 1 - i)]);
    return value;
  }
};

// As in YAML's specification: the first character is a byte-order mark, or else ASCII.
Encoding encoding_of(std::string_view bytes) {
  for (const Encoding encoding : {Encoding{4, false}, Encoding{4, true}, Encoding{2, false}, Encoding{2, true}}) {
    const std::uint32_t first = bytes.size() < encoding.width ? 0 : encoding.unit(bytes, 0);
    if (first == 0xFEFF || (first > 0 && first < 0x80)) return encoding;
  }
  return {1, false};
}

void append_utf8(std::string& text, std::uint32_t code) {
  const unsigned extra = (code >= 0x80 ? 1 : 0) + (code >= 0x800 ? 1 : 0) + (code >= 0x10000 ? 1 : 0);
  constexpr std::array kLeads{0x00U, 0xC0U, 0xE0U, 0xF0U};
  text += static_cast<char>(kLeads.at(extra) | code >> (6 * extra));
  for (unsigned i = extra; i-- > 0;) text += static_cast<char>(0x80U | (code >> (6 * i) & 0x3FU));
}

std::string to_utf8(std::string_view bytes, const std::string& source) {
  const Encoding encoding = encoding_of(bytes);
  if (encoding.width == 1) return std::string(bytes);
  const auto is_surrogate = [](std::uint32_t code, std::uint32_t kind) { return (code & ~0x3FFU) == kind; };
  std::string text;
  for (std::size_t at = 0; at < bytes.size(); at += encoding.width) {
    const std::size_t left = bytes.size() - at;
    std::uint32_t code = left < encoding.width ? UINT32_MAX : encoding.unit(bytes, at);
    if (encoding.width == 2 && left >= 4 && is_surrogate(code, 0xD800) &&
        is_surrogate(encoding.unit(bytes, at + 2), 0xDC00)) {
      at += 2;
      code = 0x10000 + ((code & 0x3FFU) << 10U | (encoding.unit(bytes, at) & 0x3FFU));
    }
    if (code > 0x10FFFF || is_surrogate(code, 0xD800) || is_surrogate(code, 0xDC00)) {
      throw InputError(
          fmt::format("{}: the file starts as UTF-{} text, but is damaged at byte {}", source, 8 * encoding.width, at));
    }
    append_utf8(text, code);
  }
  return text;
}

std::string escape(std::string_view text, bool keeps_line_ends) {
  std::string shown;
  while (!text.empty()) {
    const auto lead = static_cast<unsigned char>(text.front());
    const std::string_view letter = text.substr(0, std::max(1, std::countl_one(lead)));
    const bool is_control = lead < ' ' || lead == 0x7F || (letter >= "\u0080"sv && letter <= "\u009F"sv);
    const bool plain = is_utf8(letter) && (!is_control || (keeps_line_ends && lead == '\n'));
    shown += plain ? std::string(letter) : fmt::format("\\x{:02x}", lead);
    text.remove_prefix(plain ? letter.size() : 1);
  }
  return shown;
}

}  // namespace

std::string decode_text(std::string_view bytes, const std::string& source) {
  const std::string utf8 = to_utf8(bytes, source);
  std::string_view rest = utf8;
  if (rest.ends_with('\x1A')) rest.remove_suffix(1);  // how DOS ends a file
  std::string text;
  while (!rest.empty()) {
    // Files that were joined have a mark at each seam.
    if ((text.empty() || text.back() == '\n') && rest.starts_with(kByteOrderMark)) {
      rest.remove_prefix(kByteOrderMark.size());
      continue;
    }
    const auto byte = static_cast<unsigned char>(rest.front());
    if (byte < '\t') {
      const std::string kind = recognise(bytes);
      throw InputError(fmt::format("{}:{}: this is {}", source, std::count(text.begin(), text.end(), '\n') + 1,
                                   kind.empty() ? fmt::format("not text; it holds the byte 0x{:02x}", byte) : kind));
    }
    text += byte == '\r' ? '\n' : rest.front();
    rest.remove_prefix(rest.starts_with("\r\r\n") ? 3 : rest.starts_with("\r\n") ? 2 : 1);
  }
  return text;
}

bool is_utf8(std::string_view text) {
  int owed = 0;  // continuation bytes
  for (const char letter : text) {
    const int ones = std::countl_one(static_cast<unsigned char>(letter));
    if ((ones == 1) != (owed > 0) || ones > 4) return false;
    owed = ones == 1 ? owed - 1 : std::max(ones - 1, 0);
  }
  return owed == 0;
}

std::string escape_line(std::string_view text) { return escape(text, false); }
std::string escape_lines(std::string_view text) { return escape(text, true); }

std::string printable(std::string_view text) {
  constexpr std::size_t kLongest = 200;
  std::string_view start = text.substr(0, kLongest);
  const bool utf8 = is_utf8(text);
  while (utf8 && !is_utf8(start)) start.remove_suffix(1);
  // In another encoding, bytes that happen to form a UTF-8 character do not mean it.
  std::string shown = utf8 ? escape_line(start) : "";
  for (std::size_t i = 0; !utf8 && i < start.size(); ++i) shown += escape_line(start.substr(i, 1));
  return start.size() < text.size() ? shown + "..." : shown;
}

std::string lower_case(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

std::string recognise(std::string_view start) {
  constexpr std::array<std::array<std::string_view, 2>, 9> kSignatures{{
      {"version https://git-lfs", "a Git LFS pointer, which `git lfs pull` replaces with the file"},
      {"\x1F\x8B\x08", "a gzip file"},
      {"PK\x03\x04", "a zip file"},
      {"7z\xBC\xAF", "a 7z file"},
      {"\xFD\x37zXZ", "an xz file"},
      {"BZh9", "a bzip2 file"},
      {"\x28\xB5\x2F\xFD", "a zstd file"},
      {"GIF8", "a GIF image"},
      {"{\\rtf", "a rich-text document"},
  }};
  for (const auto& [signature, kind] : kSignatures) {
    if (start.starts_with(signature)) return std::string(kind);
  }
  if (start.starts_with("RIFF") && start.find("WEBP") == 8) return "a WebP image";
  if (start.size() > 2 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5) return "a Python pickle";
  std::string text(start.substr(std::min(start.find_first_not_of(" \t\r\n\xEF\xBB\xBF"), start.size()), 16));
  text = lower_case(text);
  for (const std::string_view tag : {"<!doctype"sv, "<html"sv, "<head"sv, "<!--"sv, "<?xml"sv}) {
    if (text.starts_with(tag)) return "a web page, as a failed download leaves";
  }
  return "";
}

}  // namespace vit
