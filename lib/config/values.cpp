#include "lib/config/values.hpp"

#include <fmt/ranges.h>
#include <pwd.h>
#include <unistd.h>

#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>

#include "lib/base/text.hpp"

namespace vit::values {
namespace {

bool is_between_digits(std::string_view text, std::size_t at) {
  const auto is_digit = [&](std::size_t i) { return i < text.size() && '0' <= text[i] && text[i] <= '9'; };
  return at > 0 && is_digit(at - 1) && is_digit(at + 1);
}

// Always decimal, so 010 is ten. 50_000 is as in Python.
template <class T>
std::optional<T> to_number(std::string_view given) {
  if (given.starts_with('+') && !given.starts_with("+-")) given.remove_prefix(1);
  std::string text;
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (given[i] != '_' || !is_between_digits(given, i)) text += given[i];
  }
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

[[noreturn]] void refuse_number(const Setting& setting, const std::string& wanted, const std::string& text) {
  const std::size_t comma = text.find(',');
  const bool has_comma = comma != std::string::npos && is_between_digits(text, comma);
  refuse(setting, wanted, has_comma ? "write a decimal comma as a point, and leave out thousands separators" : "");
}

}  // namespace

void refuse(const Setting& setting, const std::string& wanted, const std::string& advice) {
  std::string given = "empty";
  if (setting.form == Setting::Form::scalar) given = fmt::format("'{}'", setting.items[0]);
  if (setting.form == Setting::Form::list) given = fmt::format("[{}]", fmt::join(setting.items, ", "));
  throw BadValue(fmt::format("must be {}, not {}{}{}", wanted, printable(given), advice.empty() ? "" : "; ", advice));
}

std::string expand_home(const std::string& path) {
  if (path != "~" && !path.starts_with("~/")) return path;
  const char* home = std::getenv("HOME");
  if (home == nullptr || *home == '\0') {  // as under `sbatch --export=NONE`
    const passwd* user = getpwuid(getuid());
    home = user == nullptr ? "~" : user->pw_dir;
  }
  return home + path.substr(1);
}

std::string word(const Setting& setting, const std::string& wanted) {
  if (setting.form != Setting::Form::scalar) refuse(setting, wanted);
  std::string text = setting.items[0];
  text.erase(text.find_last_not_of(" \t") + 1);
  text.erase(0, text.find_first_not_of(" \t"));
  return lower_case(text);
}

bool same_name(std::string_view a, std::string_view b) {
  const auto plain = [](std::string_view name) {
    std::string letters;
    for (const unsigned char letter : name) {
      if (letter != ' ') letters += static_cast<char>(std::tolower(letter));
    }
    return letters;
  };
  return plain(a) == plain(b);
}

Index Whole::parse(const Setting& setting) const {
  const std::string wanted = fmt::format("a whole number from {} to {}", least, most);
  const std::string text = word(setting, wanted);
  std::optional<Index> value = to_number<Index>(text);
  // 1e3 and 100.0 are whole numbers. 1.000 may mean one or a thousand, so it is not taken.
  if (text.size() > 4 && text.ends_with(".000"))
    refuse(setting, wanted, "leave out the point, which may mark decimals or thousands");
  if (const auto real = to_number<double>(text);
      !value && real && *real == std::floor(*real) && std::abs(*real) < 0x1p53) {
    value = static_cast<Index>(*real);
  }
  if (!value || *value < least || *value > most) refuse_number(setting, wanted, text);
  return *value;
}

double Real::parse(const Setting& setting) const {
  const Real any;
  std::string wanted = "a finite number";
  if (least != any.least) wanted += fmt::format(" {} {}", excludes_least ? "above" : "of at least", least);
  if (most != any.most) wanted += fmt::format(" and {} {}", excludes_most ? "below" : "at most", most);
  const std::string text = word(setting, wanted);
  const std::optional<double> value = to_number<double>(text);
  if (!value || std::isnan(*value) || *value < least || *value > most) refuse_number(setting, wanted, text);
  const auto single = static_cast<float>(*value);  // as the kernels will see it
  if ((excludes_least && single == least) || (excludes_most && single == most))
    refuse(setting, wanted, single == *value ? "" : fmt::format("in fp32 it rounds to {}", single));
  return *value;
}

std::string Real::show(double value) {
  std::string text = fmt::format("{}", value);
  if (text.find('.') == std::string::npos)
    text.insert(std::min(text.find('e'), text.size()), ".0");  // YAML 1.1 needs it
  return text;
}

bool Flag::parse(const Setting& setting) {
  return Choice<bool>{{{"true", true}, {"false", false}, {"yes", true}, {"no", false}, {"on", true}, {"off", false}}}
      .parse(setting);
}

std::string Path::parse(const Setting& setting) {
  if (setting.form == Setting::Form::null) refuse(setting, "a path", "a lone ~ means null, and ~/ is the home folder");
  if (setting.form != Setting::Form::scalar || setting.items[0].empty()) refuse(setting, "a path");
  const std::string& path = setting.items[0];
  if (path.find('\0') != std::string::npos) refuse(setting, "a path");
  if (path.starts_with("\u201C") || path.starts_with("\u2018") || path.starts_with("\u201E"))
    refuse(setting, "a path", "write its curly quotes as straight ones");
  return expand_home(path);
}

std::string Path::show(const std::string& value) {
  std::string text = "\"";
  for (const char letter : value) {
    if (letter == '"' || letter == '\\') text += '\\';
    text += std::iscntrl(static_cast<unsigned char>(letter)) != 0 ? fmt::format("\\x{:02x}", int{letter})
                                                                  : std::string{letter};
  }
  return text + '"';
}

const Choice<std::vector<std::string>>& TopoOrder::named() {
  static const Choice<std::vector<std::string>> orders{
      {{"pp_first", {"pp", "dp", "sharding", "sep", "tp"}}, {"sharding_first", {"dp", "sharding", "pp", "sep", "tp"}}}};
  return orders;
}

const List<Choice<std::string>>& TopoOrder::listed() {
  static const List<Choice<std::string>> list{
      .type = {{{"pp", "pp"}, {"dp", "dp"}, {"sharding", "sharding"}, {"sep", "sep"}, {"tp", "tp"}, {"mp", "tp"}}},
      .distinct = true};
  return list;
}

std::vector<std::string> TopoOrder::parse(const Setting& setting) {
  if (setting.form == Setting::Form::list) return listed().parse(setting);
  try {
    return named().parse(setting);
  } catch (const BadValue&) {
    refuse(setting, "pp_first, sharding_first, or a list of axes such as [dp, pp, tp]");
  }
}

std::string TopoOrder::show(const std::vector<std::string>& order) {
  for (const auto& [name, axes] : named().names) {
    if (axes == order) return name;
  }
  return listed().show(order);
}

}  // namespace vit::values
