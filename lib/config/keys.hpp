#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lib/config/config.hpp"
#include "lib/config/settings.hpp"

namespace vit {

struct Key {
  std::string name;
  std::function<void(Config&, const Setting&)> read;  // throws values::BadValue
  std::function<std::string(const Config&)> show;
  std::string schema;  // of its values, in JSON
};

// The parts of a key's name. A key outside the sections is its own section and leaf.
inline std::string section_of(const std::string& key) { return key.substr(0, key.find('.')); }
inline std::string leaf_of(const std::string& key) { return key.substr(key.rfind('.') + 1); }

// Every config key, in the order in which config.yaml lists them.
const std::vector<Key>& config_keys();
const Key* find_key(const std::string& name);  // null if there is none

// Gives `model.type` its values. The registry of models calls this once, before any config is read.
void add_models(const std::vector<std::string>& types);

// A JSON object with the schema of each key, and its default as YAML.
std::string keys_as_json();

}  // namespace vit
