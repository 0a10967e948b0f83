#include "lib/checkpoint/manifest.hpp"

#include <fmt/format.h>

#include <array>
#include <nlohmann/json.hpp>

namespace vit {
namespace {

using Json = nlohmann::json;

constexpr std::size_t kSealLength = std::string_view(R"({"checksum":"0123456789abcdef",)").size();

// Far above real use, and low enough that no product of sizes overflows.
constexpr Index kMostSide = Index{1} << 28U;
constexpr Index kMostValues = Index{1} << 56U;
constexpr std::size_t kMostSlots = 16;

void require(bool holds, const std::string& problem) {
  if (!holds) throw std::invalid_argument(problem);
}

Checksum read_hex(const Json& json) { return from_hex(json.get<std::string>()); }

Index read_whole(const Json& json, Index least, Index most) {
  const Index value = json.is_number_unsigned() ? json.get<Index>() : -1;
  if (value < least || value > most) throw std::invalid_argument(fmt::format("a number is not in {}..{}", least, most));
  return value;
}

const Json::array_t& read_list(const Json& json) { return json.get_ref<const Json::array_t&>(); }

Manifest::Entry read_entry(const Json& json, const Manifest& manifest) {
  const Json& shape = json.at("shape");
  Manifest::Entry entry{read_whole(shape.at(0), 0, kMostSide),
                        read_whole(shape.at(1), 0, kMostSide),
                        {},
                        json.value("slots", manifest.slots)};
  require(entry.slots.size() <= manifest.slots.size(), "a parameter has too many slots");
  for (const Json& numbers : read_list(json.at("pieces"))) {
    const auto range = [&](std::size_t at, Index size) {
      const Index begin = read_whole(numbers.at(at), 0, size);
      return Range{begin, read_whole(numbers.at(at + 1), begin, size)};
    };
    Manifest::Piece piece{range(0, entry.rows), range(2, entry.cols),
                          read_whole(numbers.at(4), 0, std::ssize(manifest.parts) - 1), 0};
    piece.offset =
        read_whole(numbers.at(5), 0, manifest.parts[piece.part].values - piece.size() * std::ssize(entry.slots));
    entry.pieces.push_back(piece);
  }
  return entry;
}

Manifest read_members(const Json& json) {
  Manifest manifest;
  const auto loss_scale = json.at("loss_scale").get<double>();
  require(loss_scale >= 0x1p-64 && loss_scale <= 0x1p64, "the loss scale is out of range");
  manifest.progress = {read_whole(json.at("step"), 1, std::numeric_limits<std::uint32_t>::max()),
                       static_cast<float>(loss_scale), read_whole(json.at("calm_steps"), 0, kMostValues)};
  manifest.config = read_hex(json.at("config"));
  for (const auto& [name, sum] : json.value("files", Json::object_t{})) {
    require(!name.starts_with('/') && name.find("../") == std::string::npos, "a file lies outside the checkpoint");
    manifest.files[name] = read_hex(sum);
  }
  manifest.slots = json.at("slots").get<std::vector<std::string>>();
  require(manifest.slots.size() <= kMostSlots, "it has too many slots");
  for (const Json& part : read_list(json.at("parts")))
    manifest.parts.push_back({read_whole(part.at("values"), 0, kMostValues), read_hex(part.at("checksum"))});
  for (const auto& [name, entry] : json.at("parameters").get_ref<const Json::object_t&>())
    manifest.parameters[name] = read_entry(entry, manifest);
  return manifest;
}

// Up to format 2, a language model's tables had a column for each token.
void transpose_token_tables(Manifest& manifest) {
  for (auto& [name, entry] : manifest.parameters) {
    if (name != "transformer.wte.weight" && name != "model.embed_tokens.weight" && name != "lm_head.weight") continue;
    std::swap(entry.rows, entry.cols);
    for (Manifest::Piece& piece : entry.pieces) std::swap(piece.rows, piece.cols);
    entry.by_column = true;
  }
}

}  // namespace

std::string seal_manifest(std::string_view rest) {
  return fmt::format(R"({{"checksum":"{}",{})", to_hex(checksum(rest)), rest);
}

std::string format_manifest(const Manifest& manifest) {
  Json json{{"format_version", kFormatVersion},
            {"step", manifest.progress.step},
            {"loss_scale", manifest.progress.loss_scale},
            {"calm_steps", manifest.progress.calm_steps},
            {"config", to_hex(manifest.config)},
            {"files", Json::object()},
            {"slots", manifest.slots},
            {"parts", Json::array()},
            {"parameters", Json::object()}};
  for (const auto& [name, sum] : manifest.files) json["files"][name] = to_hex(sum);
  for (const auto& [values, sum] : manifest.parts)
    json["parts"].push_back({{"values", values}, {"checksum", to_hex(sum)}});
  for (const auto& [name, entry] : manifest.parameters) {
    Json pieces = Json::array();
    for (const auto& [rows, cols, part, offset] : entry.pieces)
      pieces.push_back({rows.begin, rows.end, cols.begin, cols.end, part, offset});
    json["parameters"][name] = {{"shape", {entry.rows, entry.cols}}, {"pieces", std::move(pieces)}};
    if (entry.slots != manifest.slots) json["parameters"][name]["slots"] = entry.slots;
  }
  return seal_manifest(json.dump().substr(1) + "\n");
}

Manifest parse_manifest(const std::string& text, const std::string& path) {
  try {
    const Json json = Json::parse(text);
    const Index version = read_whole(json.at("format_version"), 1, kMostValues);
    if (version > kFormatVersion) {
      throw NewerFormat(fmt::format("{}: format_version is {}, and this vit_train reads up to {}; use a newer one",
                                    path, version, kFormatVersion));
    }
    require(text.size() > kSealLength && text == seal_manifest(std::string_view(text).substr(kSealLength)),
            "it does not match its checksum");
    Manifest manifest = read_members(json);
    if (version < 3) transpose_token_tables(manifest);
    return manifest;
  } catch (const Json::exception& error) {
    throw InputError(fmt::format("{}: the file is damaged: {:.200}", path, error.what()));
  } catch (const std::invalid_argument& error) {
    throw InputError(fmt::format("{}: the file is damaged: {}", path, error.what()));
  }
}

}  // namespace vit
