// The tree is built from yaml-cpp's events. Its own has no merge keys and no limit on what aliases expand to.
#include "lib/config/yaml.hpp"

#include <fmt/format.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <array>
#include <map>
#include <set>
#include <sstream>

#include "lib/base/error.hpp"
#include "lib/base/text.hpp"
#include "lib/base/units.hpp"

namespace vit {
namespace {

using Kind = YamlNode::Kind;
using Pointer = YamlNode::Pointer;

// With every alias written out.
constexpr Index kDeepest = 32;
constexpr Index kMostValues = 100'000;
constexpr Index kMostText = Index{4} << 20U;

// yaml-cpp lets an open quote run to the end of its input. This comment goes there, so such a value swallows it.
constexpr std::string_view kLastLine = "#\x1F end\n";

// Types that change nothing here. Python's yaml.dump gives a tuple the last.
bool is_plain_tag(const std::string& tag) {
  constexpr std::array kTypes{"str", "int", "float", "bool", "null", "seq", "map", "merge", "python/tuple"};
  return tag.size() <= 1 || std::any_of(kTypes.begin(), kTypes.end(), [&](const char* type) {
           return tag == std::string("tag:yaml.org,2002:") + type;
         });
}

class TreeBuilder final : public YAML::EventHandler {
 public:
  TreeBuilder(std::string_view text, const YamlSource& source) : text_(text), source_(source) {}

  Pointer root() const { return root_; }

  void OnDocumentStart(const YAML::Mark& mark) override {
    // At a stray comma, yaml-cpp starts empty documents for ever.
    if (std::exchange(document_start_, mark.pos) == mark.pos)
      refuse(mark.line + 1, "this is not valid YAML: a comma or a bracket is out of place");
  }
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    open(Kind::null, mark, "", anchor);
    close();
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    if (value.find(kLastLine.substr(0, kLastLine.size() - 1)) != std::string::npos)
      refuse(mark.line + 1, "the quote that opens here is never closed");
    open(tag.ends_with(":null") ? Kind::null : Kind::scalar, mark, tag, anchor);
    std::string& text = open_.back().node->text = value;
    const bool is_block = mark.pos < std::ssize(text_) && (text_[mark.pos] == '|' || text_[mark.pos] == '>');
    if (is_block) text.erase(text.find_last_not_of('\n') + 1);  // nobody means a path to end in a line break
    grow(0, std::ssize(value), mark.line + 1);
    close();
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) refuse(mark.line + 1, "this alias is inside the value that it names");
    const Measured& named = found->second;
    named.node->has_alias = true;
    check_depth(named.depth, mark.line + 1);
    grow(named.values, named.text_bytes, mark.line + 1);
    attach(named);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(Kind::list, mark, tag, anchor);
  }
  void OnSequenceEnd() override { close(); }

  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(Kind::map, mark, tag, anchor);
  }
  void OnMapEnd() override { close(); }

 private:
  struct Measured {
    Pointer node;
    YAML::anchor_t anchor;
    Index values;  // while the node is open, these two are the totals before it
    Index text_bytes;
    Index depth = 1;
  };

  [[noreturn]] void refuse(Index line, const std::string& cause) const {
    throw InputError(source_.at(line) + ": " + cause);
  }

  void check_depth(Index more, Index line) const {
    if (std::ssize(open_) + more > kDeepest)
      refuse(line, fmt::format("this is nested past the limit of {} levels", kDeepest));
  }

  void grow(Index values, Index text_bytes, Index line) {
    values_ += values;
    text_bytes_ += text_bytes;
    if (values_ > kMostValues || text_bytes_ > kMostText) {
      refuse(line, fmt::format("with its aliases written out, the config is over the limit of {} values or {}",
                               format_count(kMostValues), format_bytes(kMostText)));
    }
  }

  void open(Kind kind, const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor) {
    const Index line = mark.line + 1;
    if (!is_plain_tag(tag)) refuse(line, fmt::format("the tag {} is not known; write the value out", printable(tag)));
    check_depth(1, line);
    open_.push_back({std::make_shared<YamlNode>(YamlNode{kind, line}), anchor, values_, text_bytes_});
    grow(1, 0, line);
  }

  void close() {
    Measured done = std::move(open_.back());
    open_.pop_back();
    done.values = values_ - done.values;
    done.text_bytes = text_bytes_ - done.text_bytes;
    if (done.node->kind == Kind::map) pair_up(*done.node);
    if (done.anchor != YAML::NullAnchor) anchors_.insert_or_assign(done.anchor, done);
    attach(done);
  }

  void attach(const Measured& child) {
    if (!open_.empty()) {
      open_.back().node->items.push_back(child.node);
      open_.back().depth = std::max(open_.back().depth, child.depth + 1);
    } else if (child.node->kind != Kind::null) {
      if (root_->kind != Kind::null)
        refuse(child.node->line, "a config is one YAML document, and a second starts here");
      root_ = child.node;
    }
  }

  // A map's own keys win over those that `<<` brings, and of those the earlier win.
  void pair_up(YamlNode& map) const {
    const std::vector<Pointer> items = std::exchange(map.items, {});
    Pointer merge_key;
    std::vector<Pointer> merged;
    for (std::size_t i = 0; i + 1 < items.size(); i += 2) {
      if (items[i]->text != "<<") {
        map.entries.emplace_back(items[i], items[i + 1]);
        continue;
      }
      if (merge_key) {
        refuse(items[i]->line, fmt::format("<< is a duplicate; it is also given at {}. Write <<: [*first, *second]",
                                           source_.at(merge_key->line)));
      }
      merge_key = items[i];
      merged = items[i + 1]->kind == Kind::list ? items[i + 1]->items : std::vector{items[i + 1]};
    }

    std::set<std::string> taken;
    for (const auto& entry : map.entries) taken.insert(entry.first->text);
    for (const Pointer& other : merged) {
      if (other->kind != Kind::map) refuse(merge_key->line, "<< takes a section, or a list of sections");
      for (const auto& entry : other->entries) {
        if (!taken.contains(entry.first->text)) map.entries.push_back(entry);
      }
      for (const auto& entry : other->entries) taken.insert(entry.first->text);
    }
  }

  std::string_view text_;
  const YamlSource& source_;
  Pointer root_ = std::make_shared<YamlNode>();
  std::vector<Measured> open_;
  std::map<YAML::anchor_t, Measured> anchors_;  // of closed nodes only, so the tree has no cycle
  int document_start_ = -1;
  Index values_ = 0;
  Index text_bytes_ = 0;
};

}  // namespace

Pointer parse_yaml(const std::string& text, const YamlSource& source) {
  std::istringstream stream(text + (text.ends_with('\n') ? "" : "\n") + std::string(kLastLine));
  TreeBuilder builder(text, source);
  try {
    YAML::Parser parser(stream);
    while (parser.HandleNextDocument(builder)) {
    }
  } catch (const YAML::Exception& error) {
    const Index last_line = std::count(text.begin(), text.end(), '\n') + (text.ends_with('\n') ? 0 : 1);
    throw InputError(fmt::format("{}: this is not valid YAML: {}",
                                 source.at(std::min<Index>(error.mark.line + 1, last_line)), printable(error.msg)));
  }
  return builder.root();
}

void blame_known_slips(const std::string& text, const YamlSource& source) {
  if (text.starts_with('{')) return;  // JSON, which tabs may indent
  std::istringstream lines(text);
  Index number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    const std::size_t content = line.find_first_not_of(" \t");
    if (content == std::string::npos || line[content] == '#') continue;
    if (line.find('\t') < content)
      throw InputError(source.at(number) + ": this line is indented with a tab; YAML needs spaces");
    if (line.starts_with("```")) throw InputError(source.at(number) + ": this line is a Markdown fence; remove it");
  }
}

}  // namespace vit
