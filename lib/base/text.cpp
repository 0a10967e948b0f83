#include "lib/base/text.hpp"

#include <fmt/format.h>
#include <rapidjson/encodedstream.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/stringbuffer.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <cstdint>

#include "lib/base/error.hpp"

namespace vit {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// RapidJSON tells UTF-16 and UTF-32 by their first four bytes, as the specifications of YAML and JSON do.
std::string to_utf8(std::string_view bytes, const std::string& source) {
  using namespace rapidjson;
  const char* first = bytes.data();
  if (first == nullptr) return {};
  MemoryStream memory(first, bytes.size());
  AutoUTFInputStream<unsigned, MemoryStream> characters(memory);
  if (characters.GetType() == kUTF8) return std::string(bytes);
  StringBuffer text;
  bool whole = bytes.size() % (characters.GetType() < kUTF32LE ? 2 : 4) == 0;
  while (whole && characters.Peek() != 0) whole = Transcoder<AutoUTF<unsigned>, UTF8<>>::Transcode(characters, text);
  if (whole && memory.Tell() == bytes.size()) return {text.GetString(), text.GetSize()};
  throw InputError(source + ": the file starts as UTF-16 or UTF-32 text, but is damaged or cut short");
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
