#include "lib/models/common/hub_json.hpp"

#include <fmt/format.h>
#include <filesystem>

#include "lib/base/error.hpp"
#include "lib/base/file.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"
#include "lib/config/run_files.hpp"

namespace vit {

nlohmann::json read_hub_json(const std::string& path) {
  constexpr Index kLargestFile = Index{64} << 20U;  // a classifier's config.json lists every label, twice
  return parse_json_object(decode_text(read_text(path, kLargestFile), path), path);
}

std::string hub_json_text(const nlohmann::ordered_json& json) {
  return json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

std::string text_of(const nlohmann::json& value) { return value.is_string() ? value.get<std::string>() : value.dump(); }

HubSettings::HubSettings(const std::string& folder, const nlohmann::json& json)
    : path_(std::filesystem::path(folder) / kModelFile), json_(json) {}

void HubSettings::require(const std::string& field, const nlohmann::json& needed) const {
  const auto found = json_.find(field);
  if (found != json_.end() && *found != needed)
    throw InputError(
        fmt::format("{}: {} must be {}, and is {}", path_, field, needed.dump(), printable(found->dump())));
}

void HubSettings::set(const std::string& key, const nlohmann::json& value) {
  if (!value.is_primitive()) throw InputError(fmt::format("{}: {} must be a single value", path_, key));
  settings.push_back({"model." + key, path_, Setting::Form::scalar, {text_of(value)}});
}

void HubSettings::take(const std::string& key, const std::string& field, const nlohmann::json& fallback) {
  const nlohmann::json& value = json_.contains(field) && !json_[field].is_null() ? json_[field] : fallback;
  if (!value.is_null()) set(key, value);
}

}  // namespace vit
