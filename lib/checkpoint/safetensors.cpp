#include "lib/checkpoint/safetensors.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "lib/base/error.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"
#include "lib/base/units.hpp"

namespace vit {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

constexpr Index kLengthBytes = 8;
constexpr Index kFloatBytes = 4;
constexpr Index kLargestHeader = 100'000'000;  // the format's own limit

// Half of the range is left for the offsets that are added to it.
constexpr Index kLargestTensors = Index{1} << 62U;

// 0 for a type that cannot be read.
Index width_of(const std::string& dtype) {
  if (dtype == "F32") return kFloatBytes;
  return dtype == "F16" || dtype == "BF16" ? 2 : 0;
}

float from_bf16(std::uint32_t bits) { return std::bit_cast<float>(bits << 16U); }

// To the nearest, and from halfway to the even one.
std::uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return static_cast<std::uint16_t>((bits + 0x7FFFU + (bits >> 16U & 1U)) >> 16U);
}

// The product moves the exponent to f32's bias, and is right for subnormal numbers too.
float from_f16(std::uint32_t bits) {
  const std::uint32_t moved = (bits & 0x8000U) << 16U | (bits & 0x7FFFU) << 13U;
  const bool finite = (bits & 0x7C00U) != 0x7C00U;
  return finite ? std::bit_cast<float>(moved) * 0x1p112F : std::bit_cast<float>(moved | 0x7F800000U);
}

Index bytes_of(const std::string& name, const Shape& shape, Index width) {
  Index bytes = width;
  for (const Index size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes) || bytes >= kLargestTensors)
      throw InputError(fmt::format("tensor {} of shape {} is too large for any file", name, shape));
  }
  return bytes;
}

// The library would round a fraction, and wrap a large number.
std::optional<std::vector<Index>> sizes_at(const nlohmann::json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  const auto is_size = [](const nlohmann::json& size) {
    return size.is_number_unsigned() && size.get<std::uint64_t>() < kLargestTensors;
  };
  if (!std::all_of(list->begin(), list->end(), is_size)) return std::nullopt;
  return list->get<std::vector<Index>>();
}

std::string read_header(const File& file) {
  std::string start(std::min<Index>(file.size(), 64), ' ');
  file.read(0, start.data(), std::ssize(start));
  Index length = -1;
  if (file.size() >= kLengthBytes) file.read(0, &length, kLengthBytes);
  if (length < 0 || length > file.size() - kLengthBytes) {
    const std::string kind = recognise(start);
    throw InputError(fmt::format("{}: this is not a safetensors file{}", file.path(),
                                 kind.empty() ? ", or it is cut short" : " but " + kind));
  }
  if (length > kLargestHeader) {
    throw InputError(fmt::format("{}: its header of {} bytes is over the limit of {}", file.path(),
                                 format_count(length), format_count(kLargestHeader)));
  }
  std::string text(length, ' ');
  file.read(kLengthBytes, text.data(), length);
  return text;
}

}  // namespace

bool all_finite(std::span<const float> values) {
  return std::all_of(values.begin(), values.end(), [](float value) { return std::isfinite(value); });
}

SafetensorsReader::SafetensorsReader(const std::string& path) : file_(File::open(path)) {
  const std::string text = read_header(file_);
  const Index start = kLengthBytes + std::ssize(text);
  const Index data_bytes = file_.size() - start;
  const std::string damaged = path + ": the safetensors header is damaged";
  const nlohmann::json header = parse_json_object(text, damaged);
  for (const auto& [name, entry] : header.get_ref<const nlohmann::json::object_t&>()) {
    if (name == "__metadata__") continue;
    const std::optional<Shape> shape = sizes_at(entry, "shape");
    const std::vector<Index> offsets = sizes_at(entry, "data_offsets").value_or(std::vector<Index>{});
    if (!shape || offsets.size() != 2 || offsets[1] < offsets[0] || !entry.contains("dtype") ||
        !entry["dtype"].is_string()) {
      throw InputError(
          fmt::format("{}: tensor {} needs a dtype, a shape and two data_offsets", damaged, printable(name)));
    }
    if (offsets[1] > data_bytes) {
      throw InputError(
          fmt::format("{}: tensor {} lies outside the file, which may be cut short", path, printable(name)));
    }
    entries_[name] = {entry["dtype"].get<std::string>(), *shape, {start + offsets[0], start + offsets[1]}};
  }
  refuse_overlaps();
}

void SafetensorsReader::refuse_overlaps() const {
  std::multimap<Index, const decltype(entries_)::value_type*> by_start;
  for (const auto& named : entries_) {
    if (!named.second.bytes.empty()) by_start.emplace(named.second.bytes.begin, &named);
  }
  const auto first = std::adjacent_find(by_start.begin(), by_start.end(), [](const auto& one, const auto& next) {
    return one.second->second.bytes.end > next.first;
  });
  if (first == by_start.end()) return;
  throw InputError(fmt::format("{}: tensors {} and {} overlap", file_.path(), printable(first->second->first),
                               printable(std::next(first)->second->first)));
}

std::vector<std::string> SafetensorsReader::names() const {
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) names.push_back(name);
  return names;
}

std::optional<Shape> SafetensorsReader::shape(const std::string& name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? std::nullopt : std::optional(found->second.shape);
}

void SafetensorsReader::expect(const std::string& name, const Shape& shape) const {
  const auto problem = [&](const std::string& text) {
    return InputError(fmt::format("{}: tensor {} {}", file_.path(), printable(name), text));
  };
  const auto found = entries_.find(name);
  if (found == entries_.end()) throw problem("is missing");
  const Entry& entry = found->second;
  if (entry.shape != shape) {
    throw problem(
        fmt::format("has shape {}, but the config makes it {}", printable(fmt::format("{}", entry.shape)), shape));
  }
  const Index width = width_of(entry.dtype);
  if (width == 0) throw problem(fmt::format("is {}; only F32, F16 and BF16 can be read", printable(entry.dtype)));
  const Index bytes = bytes_of(name, shape, width);
  if (entry.bytes.size() != bytes) throw problem(fmt::format("has {} bytes, not {}", entry.bytes.size(), bytes));
}

void SafetensorsReader::read(const std::string& name, Index first, std::span<float> values) const {
  const Entry& entry = entries_.at(name);
  const Index width = width_of(entry.dtype);
  if (width == 0 || first < 0 || std::ssize(values) > entry.bytes.size() / width - first) {
    throw InputError(fmt::format("{}: tensor {} is too short to hold {} values from index {}", file_.path(),
                                 printable(name), values.size(), first));
  }
  const Index offset = entry.bytes.begin + first * width;
  if (width == kFloatBytes) return file_.read(offset, values.data(), std::ssize(values) * width);
  std::vector<std::uint16_t> halves(values.size());
  file_.read(offset, halves.data(), std::ssize(values) * width);
  std::transform(halves.begin(), halves.end(), values.begin(), entry.dtype == "F16" ? from_f16 : from_bf16);
}

SafetensorsFolder::SafetensorsFolder(const std::string& folder) : path_(std::filesystem::path(folder) / kWeightsFile) {
  const auto exists = [](const std::string& path) {
    std::error_code ignored;
    return std::filesystem::exists(path, ignored);
  };
  if (!exists(path_) && exists(path_ + ".index.json")) {
    path_ += ".index.json";
    read_index(folder);
    return;
  }
  if (!exists(path_) && exists(folder + "/pytorch_model.bin")) {
    throw InputError(path_ +
                     ": there is no such file, and pytorch_model.bin cannot be read; load the folder with "
                     "transformers, and write it again with save_pretrained");
  }
  *this = SafetensorsFolder(folder, kWeightsFile);
}

SafetensorsFolder::SafetensorsFolder(const std::string& folder, const char* file)
    : path_(std::filesystem::path(folder) / file) {
  for (const std::string& name : files_.try_emplace(file, path_).first->second.names()) homes_[name] = file;
}

void SafetensorsFolder::read_index(const std::string& folder) {
  const nlohmann::json index = parse_json_object(decode_text(read_text(path_, kLargestHeader), path_), path_);
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object()) throw InputError(path_ + ": weight_map must give each tensor's file");
  for (const auto& [name, home] : map->get_ref<const nlohmann::json::object_t&>()) {
    const std::string file = home.is_string() ? home.get<std::string>() : "";
    if (file.empty() || file.find('/') != std::string::npos) {
      throw InputError(fmt::format("{}: tensor {} must be in a file of the same folder, not in {}", path_,
                                   printable(name), printable(home.dump())));
    }
    files_.try_emplace(file, std::filesystem::path(folder) / file);
    homes_[name] = file;
  }
}

std::vector<std::string> SafetensorsFolder::paths() const {
  std::vector<std::string> paths;
  paths.reserve(files_.size());
  for (const auto& [name, file] : files_) paths.push_back(file.path());
  return paths;
}

std::vector<std::string> SafetensorsFolder::names() const {
  std::vector<std::string> names;
  names.reserve(homes_.size());
  for (const auto& [name, home] : homes_) names.push_back(name);
  return names;
}

std::optional<Shape> SafetensorsFolder::shape(const std::string& name) const {
  return homes_.contains(name) ? files_.at(homes_.at(name)).shape(name) : std::nullopt;
}

void SafetensorsFolder::expect(const std::string& name, const Shape& shape) const {
  if (!homes_.contains(name)) throw InputError(fmt::format("{}: tensor {} is missing", path_, name));
  files_.at(homes_.at(name)).expect(name, shape);
}

void SafetensorsFolder::read(const std::string& name, Index first, std::span<float> values) const {
  const SafetensorsReader& file = files_.at(homes_.at(name));
  file.read(name, first, values);
  if (!all_finite(values))
    throw InputError(fmt::format("{}: tensor {} has a value that is not finite", file.path(), printable(name)));
}

SafetensorsWriter::SafetensorsWriter(const std::string& path, const std::map<std::string, Shape>& tensors, DType dtype)
    : file_(File::create(path)), dtype_(dtype) {
  nlohmann::json header{{"__metadata__", {{"format", "pt"}}}};
  Index offset = 0;
  for (const auto& [name, shape] : tensors) {
    starts_[name] = offset;
    offset += bytes_of(name, shape, size_of(dtype));
    if (offset >= kLargestTensors) throw InputError(path + ": the tensors are too large for any file");
    header[name] = {
        {"dtype", dtype == DType::f32 ? "F32" : "BF16"}, {"shape", shape}, {"data_offsets", {starts_[name], offset}}};
  }
  std::string text = header.dump();
  const Index length = round_up(std::ssize(text), kLengthBytes);
  text.resize(length, ' ');
  file_.write(0, &length, kLengthBytes);
  file_.append(text);
  for (auto& [name, start] : starts_) start += kLengthBytes + length;
}

void SafetensorsWriter::write(const std::string& name, Index first, std::span<const float> values) {
  const Index width = size_of(dtype_);
  std::vector<std::uint16_t> halves(dtype_ == DType::f32 ? 0 : values.size());
  std::ranges::transform(values.first(halves.size()), halves.begin(), to_bf16);
  file_.write(starts_.at(name) + first * width,
              halves.empty() ? static_cast<const void*>(values.data()) : halves.data(), std::ssize(values) * width);
}

}  // namespace vit
