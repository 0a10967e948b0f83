#include "lib/data/tokens/token_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <sstream>
#include <utility>
#include <vector>

#include "lib/base/extent.hpp"
#include "lib/base/text.hpp"
#include "lib/base/units.hpp"

namespace vit {
namespace {

using namespace std::string_view_literals;

static_assert(std::endian::native == std::endian::little, "token files are read as they are stored");

constexpr Range kStart{0, 4096};  // the bytes that tell a file's kind
constexpr Index kIndexHeader = 34;
constexpr Index kLlmcHeader = 1024;
constexpr Index kChatsHeader = 32;
constexpr std::uint32_t kTargetBit = 1U << 31U;

template <class Number>
Number number_at(std::string_view bytes, Index offset) {
  Number number{};
  std::memcpy(&number, &bytes[offset], sizeof number);
  return number;
}

template <class Number>
void widen(std::string_view bytes, std::span<Index> into) {
  for (Index i = 0; i < std::ssize(into); ++i) into[i] = Index{number_at<Number>(bytes, i * Index{sizeof(Number)})};
}

template <class Number>
Index largest_of(std::string_view bytes, Number mask = std::numeric_limits<Number>::max()) {
  Number largest = 0;
  for (Index at = 0; at + Index{sizeof(Number)} <= std::ssize(bytes); at += sizeof(Number))
    largest = std::max<Number>(largest, number_at<Number>(bytes, at) & mask);
  return static_cast<Index>(std::min<std::uint64_t>(largest, std::numeric_limits<std::uint32_t>::max()));
}

std::string index_path(const std::string& data) { return data.substr(0, data.rfind('.')) + ".idx"; }

void refuse_other_kinds(const Extent& file, std::string_view start) {
  if (start.starts_with('\x80')) return;  // a pickle's two bytes are common tokens too
  if (const std::string kind = recognise(start); !kind.empty()) file.refuse("this is " + kind);
}

// The lengths in tokens and the offsets in bytes of some of an index's sequences.
struct Entries {
  std::vector<std::int32_t> lengths;
  std::vector<Index> offsets;

  Entries(const Extent& index, Index sequences, Range some) : lengths(some.size()), offsets(some.size()) {
    index.read(kIndexHeader + 4 * some.begin, lengths.data(), 4 * some.size());
    index.read(kIndexHeader + 4 * sequences + 8 * some.begin, offsets.data(), 8 * some.size());
  }
};

void read_token_type(const Extent& index, int type, TokenFile& data) {
  constexpr std::array kWidths{0, 1, 1, 2, 4, 8, 0, 0, 2, 4, 8};  // 6 and 7 are floating-point numbers
  if (type >= std::ssize(kWidths) || kWidths[type] == 0)
    index.refuse(fmt::format("byte 17 gives the type {}, which is not a type of whole numbers", type));
  data.width = kWidths[type];
  data.is_signed = type >= 2 && type <= 5;
}

TokenFile inspect_megatron(const Extent& file, const Extent& index) {
  const std::string header = index.text(kStart);
  refuse_other_kinds(index, header);
  if (header.starts_with("TNTIDX")) index.refuse("this is a `lazy` or `cached` index; write it as `mmap`");
  if (index.size() < kIndexHeader) index.refuse(fmt::format("the file is cut short, at byte {}", index.size()));
  if (!header.starts_with("MMIDIDX\0\0"sv)) index.refuse("this is not Megatron's index, which starts with MMIDIDX");
  if (const auto version = number_at<std::uint64_t>(header, 9); version != 1)
    index.refuse(fmt::format("byte 9 gives the version {}, and only version 1 is known", version));

  TokenFile data{.path = file.name};
  read_token_type(index, number_at<std::uint8_t>(header, 17), data);
  const auto sequences = number_at<std::uint64_t>(header, 18);
  const auto boundaries = number_at<std::uint64_t>(header, 26);  // of documents
  const auto room = static_cast<std::uint64_t>(index.size() - kIndexHeader);
  if (sequences > room / 12 || boundaries > (room - 12 * sequences) / 8) {
    index.refuse(fmt::format("the file is cut short, at byte {}; its header lists {} sequences and {} boundaries",
                             index.size(), sequences, boundaries));
  }
  data.sequences = static_cast<Index>(sequences);
  data.tokens = file.size() / data.width;
  if (data.sequences == 0) index.refuse("it lists no sequence");
  if (file.size() % data.width != 0) {
    file.refuse(fmt::format("the file is cut short, at byte {}, within a token of the {} bytes that {} gives",
                            file.size(), data.width, index.name));
  }
  check_index(data, {data.sequences - 1, data.sequences});
  return data;
}

// Its magic numbers are dates in 2024. As two bare tokens they would start with one that GPT-2 does not have.
bool is_from_llmc(std::string_view start) {
  if (start.size() < 8) return false;
  return number_at<std::int32_t>(start, 0) / 10'000 == 2024 && number_at<std::uint32_t>(start, 4) < 256;
}

TokenFile inspect_llmc(const Extent& file, std::string_view header) {
  const auto magic = number_at<std::int32_t>(header, 0);
  const auto version = number_at<std::int32_t>(header, 4);
  const bool wide = magic == 20240801 && version == 7;
  if (!wide && (magic != 20240520 || version != 1)) {
    file.refuse(fmt::format(
        "its header has the magic number {} and version {}, but llm.c's tokens have 20240520 and 1, or 20240801 and 7",
        magic, version));
  }
  if (file.size() < kLlmcHeader) file.refuse(fmt::format("the file is cut short, at byte {}", file.size()));
  TokenFile data{file.name, kLlmcHeader, number_at<std::uint32_t>(header, 8), wide ? 4 : 2};
  if (const Index end = data.byte_of(data.tokens); end != file.size()) {
    file.refuse(fmt::format("the file {}, at byte {}; the {} that its header counts end at byte {}",
                            end > file.size() ? "is cut short" : "ends too late", file.size(),
                            counted(data.tokens, "token"), end));
  }
  return data;
}

TokenFile inspect_conversations(const Extent& file, std::string_view header) {
  if (file.size() < kChatsHeader) file.refuse(fmt::format("the file is cut short, at byte {}", file.size()));
  if (const auto version = number_at<std::uint64_t>(header, 8); version != 1)
    file.refuse(fmt::format("its conversations have the version {}, and only version 1 is known", version));
  const auto count = number_at<std::uint64_t>(header, 16);
  const auto tokens = number_at<std::uint64_t>(header, 24);
  const auto room = static_cast<std::uint64_t>(file.size() - kChatsHeader);
  if (count == 0 || count > room / 8 || tokens > room / 4 || 8 * count + 4 * tokens != room)
    file.refuse(fmt::format("the file ends at byte {}, but its header counts {} conversations and {} tokens",
                            file.size(), count, tokens));
  return {.path = file.name,
          .offset = kChatsHeader,
          .tokens = static_cast<Index>(tokens),
          .width = 4,
          .conversations = static_cast<Index>(count)};
}

// Its header is a Python literal, such as {'descr': '<u2', 'fortran_order': False, 'shape': (3, 1024), }.
TokenFile inspect_numpy(const Extent& file, std::string_view start) {
  const auto after = [&](std::string_view key) {
    const std::size_t at = start.find(key);
    if (at == std::string_view::npos) file.refuse("NumPy's header is cut short or damaged");
    return start.substr(at + key.size());
  };
  const std::string_view type = after("'descr': ").substr(0, 5);
  if (type.size() < 5 || "<|"sv.find(type[1]) > 1 || "ui"sv.find(type[2]) > 1 || "1248"sv.find(type[3]) > 3)
    file.refuse(fmt::format("its type is {}, and tokens are little-endian whole numbers", printable(type)));
  if (after("'fortran_order': ").starts_with('T'))
    file.refuse("it is stored by columns; save np.ascontiguousarray of it");
  const Index offset =
      start[6] == 1 ? 10 + number_at<std::uint16_t>(start, 8) : 12 + Index{number_at<std::uint32_t>(start, 8)};
  TokenFile data{file.name, offset, (file.size() - offset) / (type[3] - '0'), type[3] - '0', type[2] == 'i'};
  std::istringstream shape{std::string(after("'shape': ("))};
  double tokens = 1;
  for (double size = 0; shape >> size; shape.ignore()) tokens *= size;
  if (offset % 8 != 0 || data.tokens < 0 || tokens != static_cast<double>(data.tokens) ||
      data.byte_of(data.tokens) != file.size())
    file.refuse(fmt::format("the file ends at byte {}, but its header counts {:.0f} tokens from byte {}", file.size(),
                            tokens, offset));
  return data;
}

// Bytes, unlike the two halves of 16-bit tokens, are alike at even and at odd places, and stop short of 255.
bool seem_to_be_bytes(std::string_view sample) {
  std::array<Index, 256> surplus{};
  for (Index i = 0; i < std::ssize(sample); ++i) surplus[number_at<std::uint8_t>(sample, i)] += i % 2 == 0 ? 1 : -1;
  Index unlike = -std::abs(surplus[0]);  // zeros may be padding
  for (const Index count : surplus) unlike += std::abs(count);
  const Index others = std::ssize(sample) - std::ranges::count(sample, '\0');
  return others >= 1024 && unlike < others / 4 && largest_of<std::uint8_t>(sample) < 0xF5;
}

// Tokens that are read as floating-point numbers are of all sizes, or else tiny.
template <class Real>
bool seem_to_be(std::string_view sample) {
  Index others = 0;  // than zero
  for (Index at = 0; at + Index{sizeof(Real)} <= std::ssize(sample); at += sizeof(Real)) {
    const double size = std::abs(number_at<Real>(sample, at));
    const bool is_usual = size > 1e-12 && size < 1e8;
    if (size != 0 && !is_usual) return false;
    others += size != 0 ? 1 : 0;
  }
  return others >= 16;
}

// No vocabulary reaches 2^20, so the upper 16 bits of a wider token are nearly zero, and any further ones are zero.
// The parts of a small negative number, such as the -100 of a masked target, tell nothing.
Index tell_width(const Extent& file) {
  constexpr Index kRun = 16384;
  std::string sample;
  for (Index at = 0; at < file.size(); at += std::max(kRun, round_up(file.size() / 4, 8)))
    sample += file.text({at, at + kRun});
  if (seem_to_be<float>(sample) || seem_to_be<double>(sample))
    file.refuse("it seems to hold floating-point numbers; save tokens as whole ones, or set data.token_bits");
  std::array<Index, 4> largest{};  // of each 16 bits of 64
  for (Index i = 0; i < std::ssize(sample) / 2; ++i) {
    if (const Index part = number_at<std::uint16_t>(sample, 2 * i); part < 0xFF00)
      largest[i % 4] = std::max(largest[i % 4], part);
  }
  const Index lower = std::max(largest[0], largest[2]);
  const Index upper = std::max(largest[1], largest[3]);
  const bool is_wide = upper == 0 ? lower > 0 : upper < 16 && lower >= 4096;
  const bool is_short = file.size() < 128;
  if (is_wide ? is_short && file.size() % 4 == 0 : seem_to_be_bytes(sample))
    file.refuse("its tokens may not have 16 bits, and nothing says how many they have; set data.token_bits");
  if (!is_wide || is_short) return 2;
  return largest[2] == 0 && largest[3] == 0 ? 8 : 4;
}

TokenFile inspect_bare(const Extent& file, std::string_view start, std::optional<Index> bits) {
  refuse_other_kinds(file, start);
  if (file.size() == 0) file.refuse("the file is empty");
  const Index width = bits ? *bits / 8 : tell_width(file);
  if (file.size() % width != 0)
    file.refuse(fmt::format("the file is cut short, at byte {}, within a {}-bit token", file.size(), 8 * width));
  return {.path = file.name, .tokens = file.size() / width, .width = width};
}

TokenFile inspect_text(const Extent& file, std::string_view start) {
  refuse_other_kinds(file, start);
  if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF") || start.find('\0') < 4)
    file.refuse("this is UTF-16, UTF-32 or no text at all; save text as UTF-8, and name a file of tokens .bin");
  return {.path = file.name, .tokens = file.size(), .width = 1};
}

}  // namespace

void TokenFile::read(const File& file, Index first, std::span<Index> into, Field field) const {
  std::string bytes(into.size() * width, '\0');
  file.read(byte_of(first), bytes.data(), std::ssize(bytes));
  if (conversations > 0) {
    widen<std::uint32_t>(bytes, into);
    for (Index& word : into) word = field == Field::mark ? word / kTargetBit : word % kTargetBit;
    return;
  }
  switch (width) {
    case 1: return is_signed ? widen<std::int8_t>(bytes, into) : widen<std::uint8_t>(bytes, into);
    case 2: return is_signed ? widen<std::int16_t>(bytes, into) : widen<std::uint16_t>(bytes, into);
    case 4: return is_signed ? widen<std::int32_t>(bytes, into) : widen<std::uint32_t>(bytes, into);
    default: return widen<Index>(bytes, into);
  }
}

std::vector<Conversation> TokenFile::list_conversations(Index start) const {
  const Extent file = Extent::open(path);
  std::vector<std::array<std::uint32_t, 2>> table(conversations);
  file.read(byte_of(tokens), table.data(), 8 * conversations);
  std::vector<Conversation> list;
  Index end = start;
  for (const auto& [length, targets] : table) {
    if (targets >= length)
      file.refuse(fmt::format("conversation {} has {} tokens and {} targets", list.size(), length, targets));
    list.push_back({std::exchange(end, end + length), length, targets});
  }
  if (end - start != tokens)
    file.refuse(fmt::format("its conversations have {} tokens, and its header counts {}", end - start, tokens));
  return list;
}

Index TokenFile::largest_token(Index start, std::string_view bytes) const {
  bytes = bytes.substr(0, std::max<Index>(byte_of(tokens) - start, 0));
  bytes.remove_prefix(std::clamp<Index>(offset - start, 0, std::ssize(bytes)));
  switch (width) {
    case 1: return largest_of<std::uint8_t>(bytes);
    case 2: return largest_of<std::uint16_t>(bytes);
    case 4: return largest_of<std::uint32_t>(bytes, conversations > 0 ? ~kTargetBit : ~0U);
    default: return largest_of<std::uint64_t>(bytes);
  }
}

void TokenFile::require_utf8(Index start, std::string_view bytes) const {
  const auto continuation = [](std::string_view text) {  // the bytes that finish a character from before
    const auto starts_one = [](char byte) { return std::countl_one(static_cast<unsigned char>(byte)) != 1; };
    text = text.substr(0, 3);
    return text.substr(0, std::ranges::find_if(text, starts_one) - text.begin());
  };
  const Index end = start + std::ssize(bytes);
  std::string text(bytes);
  if (end < tokens) text += continuation(Extent::open(path).text({end, end + 3}));
  for (std::size_t line = start > 0 ? continuation(bytes).size() : 0, next = 0; line < text.size(); line = next + 1) {
    next = std::min(text.find('\n', line), text.size());
    if (is_utf8(std::string_view(text).substr(line, next - line))) continue;
    throw InputError(
        fmt::format("{}: the line at byte {} is not UTF-8; save the file as UTF-8, as `iconv -t utf-8` does", path,
                    start + static_cast<Index>(line)));
  }
}

bool is_text_file(const std::string& path) {
  const std::string name = lower_case(path);
  return !name.ends_with(".bin") && !name.ends_with(".npy");
}

TokenFile inspect_token_file(const std::string& path, std::optional<Index> bits) {
  const Extent file = Extent::open(path);
  const std::string start = file.text(kStart);
  if (is_text_file(path)) return inspect_text(file, start);
  if (start.starts_with("VITCHATS")) return inspect_conversations(file, start);
  if (start.starts_with("\x93NUMPY")) return inspect_numpy(file, start);
  if (stamp_of(index_path(path))) return inspect_megatron(file, Extent::open(index_path(path)));
  return is_from_llmc(start) ? inspect_llmc(file, start) : inspect_bare(file, start, bits);
}

void check_index(const TokenFile& data, Range sequences) {
  if (sequences.empty()) return;
  constexpr Index kAtOnce = Index{1} << 16U;
  const Extent index = Extent::open(index_path(data.path));
  const Index bytes = data.byte_of(data.tokens);
  for (Index first = sequences.begin; first < sequences.end; first += kAtOnce) {
    const Index count = std::min(kAtOnce, sequences.end - first);
    const Entries entries(index, data.sequences, {first, std::min(first + count + 1, data.sequences)});
    for (Index i = 0; i < count; ++i) {
      const Index begin = entries.offsets[i];
      const Index length = entries.lengths[i];
      const auto refuse = [&](const std::string& cause) {
        index.refuse(
            fmt::format("sequence {} has {} from byte {}, but {}", first + i, counted(length, "token"), begin, cause));
      };
      if (begin < 0 || length < 0) refuse("neither can be negative");
      if (first + i == 0 && begin != 0) refuse("it must start at byte 0");
      if (begin > bytes - length * data.width) refuse(fmt::format("{} is cut short, at byte {}", data.path, bytes));
      const bool is_last = first + i + 1 == data.sequences;
      const Index end = begin + length * data.width;
      if (is_last && end != bytes) refuse(fmt::format("it is the last, and {} goes on to byte {}", data.path, bytes));
      if (!is_last && end != entries.offsets[i + 1])
        refuse(fmt::format("the next one starts at byte {}", entries.offsets[i + 1]));
    }
  }
}

}  // namespace vit
