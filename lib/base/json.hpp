#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

namespace vit {

// Throws InputError, starting with `source`, unless the text is one JSON object that repeats no key and is within the
// limits on depth and on the number of values.
nlohmann::json parse_json_object(const std::string& text, const std::string& source);

// On one line. Bytes that are not UTF-8, as a file's name may have, become U+FFFD.
std::string json_line(const nlohmann::ordered_json& json);

}  // namespace vit
