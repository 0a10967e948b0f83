// What each type of value accepts, as a JSON Schema. scripts/dev/config_reference.py makes the config's from these.
#pragma once

#include <fmt/ranges.h>

#include <concepts>

#include "lib/config/values.hpp"

namespace vit::values {

inline std::string schema(const Whole& type) {
  return fmt::format(R"({{"type": "integer", "minimum": {}, "maximum": {}}})", type.least, type.most);
}

inline std::string schema(const Real& type) {
  std::string bounds;
  if (type.least != Real{}.least)
    bounds += fmt::format(R"(, "{}": {})", type.excludes_least ? "exclusiveMinimum" : "minimum", type.least);
  if (type.most != Real{}.most)
    bounds += fmt::format(R"(, "{}": {})", type.excludes_most ? "exclusiveMaximum" : "maximum", type.most);
  return fmt::format(R"({{"type": "number"{}}})", bounds);
}

inline std::string schema(const Flag& /*type*/) { return R"({"type": "boolean"})"; }

template <class Text>
requires std::same_as<decltype(Text::parse(Setting{})), std::string> std::string schema(const Text& /*type*/) {
  return R"({"type": "string", "minLength": 1})";
}

template <class T>
std::string schema(const Choice<T>& type) {
  std::vector<std::string> names;
  names.reserve(type.names.size());
  for (const auto& name : type.names) names.push_back('"' + name.first + '"');
  return fmt::format(R"({{"enum": [{}]}})", fmt::join(names, ", "));
}

template <class Type>
std::string schema(const List<Type>& list) {
  return fmt::format(R"({{"type": "array", "items": {}{}{}}})", schema(list.type),
                     list.length ? fmt::format(R"(, "minItems": {0}, "maxItems": {0})", *list.length) : "",
                     list.distinct ? R"(, "uniqueItems": true)" : "");
}

template <class Type>
std::string schema(const Optional<Type>& optional) {
  return fmt::format(R"({{"anyOf": [{}, {{"type": "null"}}]}})", schema(optional.type));
}

inline std::string schema(const TopoOrder& /*type*/) {
  return fmt::format(R"({{"anyOf": [{}, {}]}})", schema(TopoOrder::named()), schema(TopoOrder::listed()));
}

}  // namespace vit::values
