#include "lib/base/csv.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "lib/base/error.hpp"

namespace vit {
namespace {

std::string trimmed(std::string_view cell) {
  for (std::size_t before = 0; before != cell.size();) {
    before = cell.size();
    for (const std::string_view space : {" ", "\t", "\u00A0"}) {
      if (cell.starts_with(space)) cell.remove_prefix(space.size());
      if (cell.ends_with(space)) cell.remove_suffix(space.size());
    }
  }
  return std::string(cell);
}

// Removes a quoted part from the start of `text`. Two quotes in it stand for one.
std::optional<std::string> take_quoted(std::string_view& text) {
  std::string cell;
  while (text.starts_with('"')) {
    const std::size_t end = text.find('"', 1);
    if (end == std::string::npos) return std::nullopt;
    cell += text.substr(1, end - 1);
    text.remove_prefix(end + 1);
    if (text.starts_with('"')) cell += '"';
  }
  return cell;
}

}  // namespace

std::vector<CsvRow> parse_csv(std::string_view text, char separator, const std::string& source) {
  const std::string ends{separator, '\n'};
  std::vector<CsvRow> rows;
  for (Index line = 1; !text.empty();) {
    CsvRow row{line};
    for (bool more = true; more;) {
      text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
      const std::optional<std::string> quoted = take_quoted(text);
      if (!quoted) throw InputError(fmt::format("{}:{}: a quote is opened here and never closed", source, line));
      line += std::ranges::count(*quoted, '\n');
      const std::size_t end = std::min(text.find_first_of(ends), text.size());
      row.cells.push_back(trimmed(*quoted + std::string(text.substr(0, end))));
      more = end < text.size() && text[end] != '\n';
      text.remove_prefix(std::min(end + 1, text.size()));
    }
    ++line;
    if (!std::ranges::all_of(row.cells, &std::string::empty)) rows.push_back(std::move(row));
  }
  return rows;
}

std::string csv_cell(std::string_view text, std::string_view guard) {
  std::string cell = "\"";
  const std::size_t first = text.find_first_not_of(' ');
  if (first != std::string::npos && text.find_first_of("=+-@\t\r\n") == first) cell += guard;
  for (const char letter : text) cell.append(letter == '"' ? 2 : 1, letter);
  return cell + '"';
}

}  // namespace vit
