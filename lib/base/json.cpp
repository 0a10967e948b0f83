#include "lib/base/json.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <set>

#include "lib/base/error.hpp"
#include "lib/base/text.hpp"
#include "lib/base/units.hpp"

namespace vit {
namespace {

using Json = nlohmann::json;

constexpr std::size_t kDeepest = 32;
constexpr Index kMostValues = 3'000'000;  // a config.json with the most labels that a model may have holds two million

// A first pass that builds nothing, because a parsed value takes up to 50 times the bytes of its text.
class Inspector final : public nlohmann::json_sax<Json> {
 public:
  explicit Inspector(std::string source) : source_(std::move(source)) {}

  bool null() override { return count(); }
  bool boolean(bool /*value*/) override { return count(); }
  bool number_integer(number_integer_t /*value*/) override { return count(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return count(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return count(); }
  bool string(string_t& /*value*/) override { return count(); }
  bool binary(binary_t& /*value*/) override { return count(); }
  bool start_object(std::size_t /*size*/) override { return enter(); }
  bool start_array(std::size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(string_t& name) override {
    if (!keys_.back().insert(name).second) refuse(fmt::format("the key \"{}\" is a duplicate", printable(name)));
    return true;
  }

  bool parse_error(std::size_t /*byte*/, const std::string& /*token*/, const Json::exception& error) override {
    const std::string_view words = error.what();
    refuse(printable(words.substr(words.find("] ") + 2)));  // without the library's error number
  }

 private:
  [[noreturn]] void refuse(const std::string& cause) const { throw InputError(source_ + ": " + cause); }

  bool count() {
    if (++values_ > kMostValues) refuse(fmt::format("it is over the limit of {} values", format_count(kMostValues)));
    return true;
  }

  bool enter() {
    if (keys_.size() == kDeepest) refuse(fmt::format("it is nested past the limit of {} levels", kDeepest));
    keys_.emplace_back();
    return count();
  }

  bool leave() {
    keys_.pop_back();
    return true;
  }

  std::string source_;
  std::vector<std::set<std::string>> keys_;  // of each open level
  Index values_ = 0;
};

}  // namespace

Json parse_json_object(const std::string& text, const std::string& source) {
  if (const std::string kind = recognise(text); !kind.empty()) throw InputError(source + ": this is " + kind);
  Inspector inspector(source);
  Json::sax_parse(text, &inspector);
  Json json = Json::parse(text);
  if (!json.is_object()) throw InputError(source + ": this is not a JSON object");
  return json;
}

std::string json_line(const nlohmann::ordered_json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace vit
