// Reads and writes the JSON files of a Hugging Face folder.
#pragma once

#include <nlohmann/json.hpp>

#include "lib/config/config.hpp"

namespace vit {

nlohmann::json read_hub_json(const std::string& path);
std::string hub_json_text(const nlohmann::ordered_json& json);  // as a file holds it
std::string text_of(const nlohmann::json& value);               // a string without its quotes

// Turns the fields of a config.json into settings, whose origin is that file.
class HubSettings {
 public:
  HubSettings(const std::string& folder, const nlohmann::json& json);

  const std::string& path() const { return path_; }

  // Throws InputError if the file gives the field another value, which would make it a model that is not computed here.
  void require(const std::string& field, const nlohmann::json& needed) const;

  // Sets `model.<key>`.
  void set(const std::string& key, const nlohmann::json& value);

  // The same, from a field of the file, or from `fallback` if that is absent or null. Without either it does nothing.
  void take(const std::string& key, const std::string& field, const nlohmann::json& fallback = {});

  std::vector<Setting> settings;

 private:
  std::string path_;
  const nlohmann::json& json_;
};

}  // namespace vit
