#include "lib/engine/event_file.hpp"

#include <array>
#include <bit>
#include <chrono>
#include <cstring>
#include <filesystem>

#include "lib/base/text.hpp"

namespace vit {
namespace {

static_assert(std::endian::native == std::endian::little);

double now() { return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count(); }

template <class Number>
std::string raw(Number number) {
  const auto bytes = std::bit_cast<std::array<char, sizeof number>>(number);
  return {bytes.begin(), bytes.end()};
}

std::string varint(std::uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7U) bytes += static_cast<char>(number | 0x80U);
  return bytes + static_cast<char>(number);
}

// A field starts with its number and its wire type.
std::string field(unsigned number, Index value) { return varint(number << 3U) + varint(value); }
std::string field(unsigned number, double value) { return varint(number << 3U | 1U) + raw(value); }
std::string field(unsigned number, float value) { return varint(number << 3U | 5U) + raw(value); }
std::string field(unsigned number, const std::string& value) {
  return varint(number << 3U | 2U) + varint(value.size()) + value;
}

// Of Event, Summary and Summary.Value, in TensorBoard's event.proto and summary.proto.
constexpr unsigned kWallTime = 1;
constexpr unsigned kStep = 2;
constexpr unsigned kFileVersion = 3;
constexpr unsigned kSummary = 5;
constexpr unsigned kValue = 1;
constexpr unsigned kTag = 1;
constexpr unsigned kSimpleValue = 2;

// TensorBoard takes text for Markdown, in which an indented block shows as it is.
std::string text_value(const std::string& tag, const std::string& text) {
  constexpr unsigned kTensor = 8;
  constexpr unsigned kMetadata = 9;
  constexpr Index kStringType = 7;
  std::string block = "    ";
  for (const char letter : escape_lines(text)) block += letter == '\n' ? "\n    " : std::string(1, letter);
  return field(kTag, tag) + field(kTensor, field(1, kStringType) + field(2, std::string()) + field(8, block)) +
         field(kMetadata, field(1, field(1, std::string("text"))));
}

// The bytes, and then their CRC-32C, rotated and offset as TFRecord wants it.
std::string checked(const std::string& bytes) {
  std::uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1U ^ (crc & 1U) * 0x82F63B78U;
  }
  return bytes + raw(std::rotr(~crc, 15) + 0xA282EAD8U);
}

constexpr Index kTimeOffset = 13;  // past the length, its CRC, and the first field's number

std::string frame(double time, const std::string& fields) {
  const std::string event = field(kWallTime, time) + fields;
  return checked(raw(std::uint64_t{event.size()})) + checked(event);
}

}  // namespace

EventFile::EventFile(const std::string& path)
    : file_(std::filesystem::exists(path) ? File::extend(path) : File::create(path)),
      old_end_(file_.size()),
      time_(now()) {
  put(field(kFileVersion, std::string("brain.Event:2")));
}

void EventFile::add(Index step, const Scalars& scalars, const Texts& texts) {
  if (std::exchange(step_, step) != step) time_ = now();
  std::string summary;
  for (const auto& [tag, value] : scalars)
    summary += field(kValue, field(kTag, tag) + field(kSimpleValue, static_cast<float>(value)));
  for (const auto& [tag, text] : texts) summary += field(kValue, text_value(tag, text));
  put(field(kStep, step) + field(kSummary, summary));
}

void EventFile::cut() {
  if (old_end_ > end_) file_.truncate(end_);
  old_end_ = 0;
}

void EventFile::put(const std::string& fields) {
  const std::string fresh = frame(time_, fields);
  const Index size = std::ssize(fresh);
  if (end_ + size <= old_end_) {
    std::string old(size, '\0');
    file_.read(end_, old.data(), size);
    double old_time = 0;
    std::memcpy(&old_time, &old[kTimeOffset], sizeof old_time);
    if (old == frame(old_time, fields)) {
      time_ = old_time;
      end_ += size;
      return;
    }
  }
  cut();
  file_.write(end_, fresh.data(), size);
  end_ += size;
}

}  // namespace vit
