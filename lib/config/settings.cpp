#include "lib/config/settings.hpp"

#include <fmt/format.h>

#include <map>

#include "lib/base/error.hpp"
#include "lib/base/file.hpp"
#include "lib/base/text.hpp"
#include "lib/config/keys.hpp"
#include "lib/config/suggestions.hpp"
#include "lib/config/yaml.hpp"

namespace vit {
namespace {

using Kind = YamlNode::Kind;

constexpr Index kLargestConfig = Index{1} << 20U;

bool starts_a_key(const std::string& name) {
  const auto& keys = config_keys();
  return std::any_of(keys.begin(), keys.end(),
                     [&](const Key& key) { return key.name == name || key.name.starts_with(name + "."); });
}

// Copying from a web page turns spaces into no-break spaces. Those from a path's first / or quote on may be meant.
std::string with_plain_spaces(std::string_view rest) {
  constexpr std::string_view kNoBreakSpace = "\xC2\xA0";
  std::string text;
  bool in_path = false;
  while (!rest.empty()) {
    const bool mend = !in_path && rest.starts_with(kNoBreakSpace);
    text += mend ? ' ' : rest.front();
    rest.remove_prefix(mend ? kNoBreakSpace.size() : 1);
    in_path = text.back() != '\n' && (in_path || std::string_view("/\"'").find(text.back()) != std::string::npos);
  }
  return text;
}

// Flattens nested maps into dotted keys.
class Flattener {
 public:
  explicit Flattener(YamlSource source) : source_(std::move(source)) {}

  std::vector<Setting> read(const std::string& text, const std::string& key) try {
    const YamlNode::Pointer root = parse_yaml(text, source_);
    if (root->kind == Kind::null) return {};
    if (key.empty() && root->kind != Kind::map)
      throw InputError(source_.at(root->line) + ": a config is a map of `key: value` lines");
    add(key, *root, source_.at(root->line));
    return settings_;
  } catch (const InputError&) {
    blame_known_slips(text, source_);
    throw;
  }

 private:
  void add(const std::string& key, const YamlNode& node, const std::string& where) {
    if (node.kind == Kind::map && key.find('.') == std::string::npos) return add_section(key, node);
    if (node.kind == Kind::map) {
      // As ColossalAI's parallel.tensor is.
      if (find_key(key) == nullptr && intended_key(key)) throw InputError(where + ": " + unknown_key(key));
      throw InputError(
          fmt::format("{}: {} takes a value, not a section; check the indentation", where, printable(key)));
    }
    Setting setting{.key = key, .origin = where};
    if (node.kind == Kind::scalar) {
      setting.form = Setting::Form::scalar;
      setting.items = {node.text};
    } else if (node.kind == Kind::list) {
      setting.form = Setting::Form::list;
      for (const YamlNode::Pointer& item : node.items) {
        if (item->kind != Kind::scalar)
          throw InputError(fmt::format("{}: {} has an item that is not a plain value", where, printable(key)));
        setting.items.push_back(item->text);
      }
    }
    settings_.push_back(setting);
  }

  void add_section(const std::string& section, const YamlNode& map) {
    for (const auto& [name, value] : map.entries) {
      const std::string where = source_.at(name->line);
      if (name->kind != Kind::scalar || name->text.empty() || name->text.size() > kLongestName)
        throw InputError(where + ": a key must be a short, plain name");
      const std::string key = (section.empty() ? "" : section + ".") + name->text;
      const auto [first, is_new] = seen_.emplace(key, where);
      if (!is_new) {
        throw InputError(
            fmt::format("{}: {} is a duplicate; it is also given at {}", where, printable(key), first->second));
      }
      if (value->kind == Kind::null && name->text.find_first_not_of("0123456789") == std::string::npos) {
        throw InputError(fmt::format("{}: {} has no key; if it follows a decimal comma, write a point", where,
                                     name->text));  // as in {lr: 0,001}
      }
      if (key.starts_with("x-")) continue;
      if (section.empty() && value->has_alias && !starts_a_key(key)) {
        settings_.push_back({key, where, Setting::Form::anchor});
      } else {
        add(key, *value, where);
      }
    }
  }

  static constexpr std::size_t kLongestName = 200;  // a section's name is copied into each of its keys

  YamlSource source_;
  std::map<std::string, std::string> seen_;
  std::vector<Setting> settings_;
};

}  // namespace

std::vector<Setting> read_config_file(const std::string& path) {
  const std::string text = decode_text(read_text(path, kLargestConfig), path);
  if (const std::string kind = recognise(text); !kind.empty()) throw InputError(path + ": this is " + kind);
  if (text.find_first_not_of(" \t\n") == std::string::npos)
    throw InputError(path + ": the file is empty; check that it was saved");
  return read_settings(text, path);
}

std::vector<Setting> read_settings(const std::string& text, const std::string& source) {
  return Flattener({source}).read(with_plain_spaces(text), "");
}

std::vector<Setting> read_override(const std::string& assignment) {
  const std::string origin = "--set " + printable(assignment);
  const std::size_t equals = assignment.find('=');
  if (equals == std::string::npos || equals == 0) throw InputError(origin + ": the form is --set key.path=value");
  const std::string key = assignment.substr(0, equals);
  const std::string value = assignment.substr(equals + 1);
  if (value.empty()) throw InputError(origin + ": the value is empty; write null to unset a key");
  if (value == "null" || value == "Null" || value == "NULL" || value == "~") return {{.key = key, .origin = origin}};
  if (std::string_view("[{\"'").find(value[0]) != std::string::npos)
    return Flattener({.name = origin, .has_lines = false}).read(value, key);
  return {{key, origin, Setting::Form::scalar, {value}}};  // as it stands, so that a path may hold # or :
}

}  // namespace vit
