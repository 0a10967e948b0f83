// What to tell someone who has given a key that does not exist.
#pragma once

#include <optional>
#include <string>

namespace vit {

// Our key for a name that another trainer uses, for a key in the wrong section, or for a close spelling of one.
std::optional<std::string> intended_key(const std::string& name);

// "unknown key NAME; " and then the intended key, or else the keys of its section.
std::string unknown_key(const std::string& name);

}  // namespace vit
