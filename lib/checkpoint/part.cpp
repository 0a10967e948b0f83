#include "lib/checkpoint/part.hpp"

#include <fmt/format.h>

#include <bit>

namespace vit {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

constexpr Index kValueBytes = sizeof(float);

template <class T>
std::string_view raw(std::span<T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

}  // namespace

std::string part_path(const std::string& checkpoint, Index part) {
  return fmt::format("{}/part-{:05}.bin", checkpoint, part);
}

void PartWriter::append(std::span<const float> values) {
  file_.append(raw(values));
  while (!values.empty()) {
    const auto some = values.first(std::min(kBlockValues - std::ssize(block_), std::ssize(values)));
    values = values.subspan(some.size());
    block_.insert(block_.end(), some.begin(), some.end());
    if (std::ssize(block_) < kBlockValues) return;
    table_.push_back(checksum(raw(std::span(block_))));
    block_.clear();
  }
}

Checksum PartWriter::finish() {
  if (!block_.empty()) table_.push_back(checksum(raw(std::span(block_))));
  file_.append(raw(std::span(table_)));
  file_.sync();
  return checksum(raw(std::span(table_)));
}

PartReader::PartReader(const std::string& path, const Manifest::Part& part)
    : file_(File::open(path)), values_(part.values) {
  const Index blocks = ceil_div(values_, kBlockValues);
  const Index table_bytes = blocks * Index{sizeof(Checksum)};
  if (const Index wanted = values_ * kValueBytes + table_bytes; file_.size() != wanted)
    throw InputError(fmt::format("{}: the file has {} bytes, not {}", path, file_.size(), wanted));
  table_.resize(blocks);
  file_.read(values_ * kValueBytes, table_.data(), table_bytes);
  if (checksum(raw(std::span(table_))) != part.checksum)
    throw InputError(path + ": the file's table does not match the manifest's checksum");
}

void PartReader::read(Index first, std::span<float> values) {
  while (!values.empty()) {
    load_block(first / kBlockValues);
    const Index count = std::min(std::ssize(values), std::ssize(block_) - first % kBlockValues);
    std::copy_n(block_.begin() + first % kBlockValues, count, values.begin());
    values = values.subspan(count);
    first += count;
  }
}

void PartReader::load_block(Index number) {
  if (number == loaded_) return;
  const Index first = number * kBlockValues;
  loaded_ = -1;
  block_.resize(std::min(kBlockValues, values_ - first));
  file_.read(first * kValueBytes, block_.data(), std::ssize(block_) * kValueBytes);
  if (checksum(raw(std::span(block_))) != table_[number]) {
    throw InputError(
        fmt::format("{}: the block at byte {} does not match its checksum", file_.path(), first * kValueBytes));
  }
  loaded_ = number;
}

}  // namespace vit
