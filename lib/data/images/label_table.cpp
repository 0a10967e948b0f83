#include "lib/data/images/label_table.hpp"

#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <sstream>

#include "lib/base/csv.hpp"
#include "lib/base/extent.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"
#include "lib/base/unicode.hpp"
#include "lib/data/images/folder_files.hpp"

namespace vit {
namespace {

using Cells = std::vector<std::string>;
using Column = std::optional<std::size_t>;
using NameTest = std::function<bool(const std::string&)>;

constexpr Index kLargestTable = Index{256} << 20U;
constexpr std::size_t kMostTitleLines = 20;
constexpr std::size_t kMostColumns = 1024;  // of JSON Lines, and of the text before a list's separator

std::string cell(const CsvRow& row, std::size_t i) { return i < row.cells.size() ? row.cells[i] : ""; }

Index filled(const CsvRow& row) { return std::ssize(row.cells) - std::ranges::count(row.cells, ""); }

std::string plain(std::string name) {
  std::ranges::replace(name, ' ', '_');
  return lower_case(name);
}

std::string file_in(std::string text) {
  std::ranges::replace(text, '\\', '/');
  return composed(text.substr(text.starts_with("./") ? 2 : 0));
}

// One missing value makes pandas write all others as 1.0. But 1.000 may be a thousand.
std::string label_in(const std::string& text) {
  if (is_among(lower_case(text), {"na", "n/a", "#n/a", "<na>", "nan", "null"})) return "";
  std::string digits = text;
  std::ranges::replace(digits, ',', '.');
  double value = 0;
  const bool is_number = std::from_chars(digits.data(), &digits[digits.size()], value).ptr == &digits[digits.size()];
  const std::size_t mark = digits.find_first_of(".+");
  const bool may_be_whole = is_number && mark < digits.size() && (digits.size() - mark != 4 || digits[mark] == '+');
  return may_be_whole && value == std::trunc(value) ? fmt::format("{:.0f}", value) : composed(text);
}

std::optional<bool> truth_in(const std::string& text) {
  const std::string word = lower_case(label_in(text));
  return is_among(word, {"0", "1", "false", "true"}) ? std::optional(word == "1" || word == "true") : std::nullopt;
}

class Table {
 public:
  Table(std::string path, const std::optional<std::string>& label_column, const NameTest& names_image)
      : path_(std::move(path)),
        is_image_([&](const std::string& text) { return has_image_ending(text) || names_image(file_in(text)); }) {
    if (label_column) label_columns_ = {plain(*label_column)};
    const std::string text = decode_text(read_text(path_, kLargestTable), path_);
    if (ending_of(path_) == ".jsonl") {
      parse_json_lines(text);
    } else if (!parse(text, 2) && !parse(with_tabs(text), 2)) {
      parse(text, 1);
    }
    std::erase_if(rows_, [&](const CsvRow& row) { return row.cells == header_.cells; });  // joined tables repeat it
    const bool has_one_line = text.find('\n') >= text.find_last_not_of(" \n") || text.size() < 2;
    if (rows_.empty() && has_one_line && ending_of(path_) != ".txt") refuse({1}, "this table has no rows");
    for (CsvRow& row : rows_) {
      while (row.cells.size() > 1 && row.cells.back().empty()) row.cells.pop_back();
      if (row.cells.size() <= header_.cells.size()) continue;
      if (has_header()) refuse(row, "this row has more cells than the header; a cell with the separator needs quotes");
      header_.cells.resize(row.cells.size());
    }
  }

  std::vector<TableRow> read() const {
    Column label = find(header_, label_columns_);
    const Column file = file_column(label.has_value());
    if (!file) return {};
    const Column split = split_column(*file, label);
    std::vector<std::size_t> others;
    for (std::size_t i = 0; i < header_.cells.size(); ++i) {
      if (i != file && i != split && !(has_header() && header_.cells[i].empty())) others.push_back(i);
    }
    const bool has_boxes = path_.ends_with("val_annotations.txt");  // Tiny-ImageNet's, after the label
    if (!has_header() && (others.size() == 1 || (has_boxes && !others.empty()))) label = others[0];

    std::vector<TableRow> rows;
    for (const CsvRow& row : rows_) {
      TableRow& own = rows.emplace_back(TableRow{row.line, file_in(cell(row, *file))});
      if (split) own.split = split_in(row, *split);
      if (label || !others.empty()) own.label = label ? label_in(cell(row, *label)) : marked_class(row, others);
      const std::string name = own.label.value_or("");
      if (!is_utf8(own.file + name)) refuse(row, "this text is not UTF-8, so it is ambiguous; save it as CSV UTF-8");
      const bool has_numbers = name.find(' ') < name.size() && name.find_first_not_of("-0123456789. ") > name.size();
      const bool is_error = name.starts_with('#') && name.find_first_of("!?") == name.size() - 1;  // a spreadsheet's
      if (has_numbers || is_error || name.find_first_of("[{") == 0 || name.find_first_of("\t\n\x1b") < name.size())
        refuse(row, fmt::format(R"("{}" is not one label)", printable(name)));
    }
    return rows;
  }

 private:
  bool has_header() const { return header_.line > 0; }

  [[noreturn]] void refuse(const CsvRow& row, const std::string& cause) const {
    throw InputError(fmt::format("{}:{}: {}", path_, row.line, cause));
  }

  void parse_json_lines(const std::string& text) {
    std::istringstream lines(text);
    header_.line = 1;
    for (CsvRow row{1, {""}}; std::getline(lines, row.cells[0]); row = {row.line + 1, {""}}) {
      const std::string line = std::exchange(row.cells[0], "");
      if (line.find_first_not_of(" \t") == std::string::npos) continue;
      const nlohmann::json record = parse_json_object(line, fmt::format("{}:{}", path_, row.line));
      for (const auto& [key, value] : record.items()) {
        const std::size_t i = std::ranges::find(header_.cells, key) - header_.cells.begin();
        if (i == kMostColumns) refuse(row, fmt::format("the records have over {} different keys", kMostColumns));
        if (i == header_.cells.size()) header_.cells.push_back(key);
        row.cells.resize(std::max(row.cells.size(), i + 1));
        row.cells[i] = value.is_string() ? value.get<std::string>() : value.is_null() ? "" : value.dump();
      }
      rows_.push_back(row);
    }
  }

  // Titles may stand above the table. It starts at a header with the usual names, or else at the first line with an
  // image, whose header is then the line above if that names enough columns.
  bool parse(const std::string& text, std::size_t least_cells) {
    std::istringstream lines(text);
    std::string above;
    std::string skipped;  // a line end for each title, so that rows keep their numbers
    std::size_t start = 0;
    for (std::string line; skipped.size() <= kMostTitleLines && std::getline(lines, line); skipped += '\n') {
      const std::size_t begin = std::exchange(start, start + line.size() + 1);
      std::erase(line, '"');
      for (const char separator : {',', ';', '\t', '|'}) {
        const std::vector<CsvRow> own = parse_csv(skipped + line, separator, path_);
        if (own.empty() || own[0].cells.size() < least_cells) continue;
        const bool is_header = find(own[0], file_columns_) && (find(own[0], label_columns_) || filled(own[0]) > 2);
        if (!is_header && std::ranges::none_of(own[0].cells, is_image_)) continue;
        rows_ = parse_csv(skipped + text.substr(begin), separator, path_);
        const std::vector<CsvRow> titles = is_header ? std::vector{rows_.at(0)} : parse_csv(above, separator, path_);
        if (!titles.empty() && (is_header || filled(titles.back()) >= std::min<Index>(filled(own[0]), 2)))
          header_ = titles.back();
        return true;
      }
      above += line.starts_with('#') ? "\n" : line + "\n";
    }
    return false;
  }

  // In a list, a space ends the path. But paths and labels may have spaces too.
  std::string with_tabs(const std::string& text) const {
    std::istringstream lines(text);
    std::string all;
    for (std::string line; std::getline(lines, line); all += line + '\n') {
      std::erase(line, '"');
      line.erase(0, line.find_first_not_of(' '));
      std::size_t space = line.find(' ');
      while (space < kMostColumns && !is_image_(line.substr(0, space))) space = line.find(' ', space + 1);
      if (space >= kMostColumns && !is_image_(line)) space = line.find(' ');
      if (space < line.size()) line[space] = '\t';
    }
    return all;
  }

  Column find(CsvRow header, const Cells& names) const {
    std::ranges::transform(header.cells, header.cells.begin(), plain);
    for (const std::string& name : names) {
      const auto count = std::ranges::count(header.cells, name);
      if (count > 1) refuse(header, "two columns are called " + name);
      if (count == 1) return std::ranges::find(header.cells, name) - header.cells.begin();
    }
    return std::nullopt;
  }

  // Numbers may match files' names by chance, so a column that has their endings comes first.
  Column file_column(bool has_labels) const {
    const Column named = find(header_, file_columns_);
    const auto row =
        std::ranges::find_if(rows_, [&](const auto& one) { return std::ranges::any_of(one.cells, is_image_); });
    if (row == rows_.end()) return has_labels ? named : std::nullopt;
    const Cells& first = row->cells;
    const std::string own = named ? cell(*row, *named) : "";
    auto found = std::ranges::find_if(first, has_image_ending);
    if (has_image_ending(own) || (named && found == first.end() && (has_labels || is_image_(own)))) return named;
    if (found == first.end()) found = std::ranges::find_if(first, is_image_);
    return found - first.begin();
  }

  // It has a usual name, or mostly the names of splits.
  Column split_column(std::size_t file, Column label) const {
    Column found = find(header_, {"split", "partition", "is_valid", "is_val", "is_test", "is_train"});
    if (!found && label) found = find(header_, {"train", "test"});
    for (std::size_t i = 0; !found && i < header_.cells.size(); ++i) {
      const auto is_split = [&](const CsvRow& row) {
        return cell(row, i).find_first_of("/. _") == std::string::npos && split_named(cell(row, i));
      };
      if (i != file && i != label && 2 * std::ranges::count_if(rows_, is_split) > std::ssize(rows_)) found = i;
    }
    return found;
  }

  DataSplit split_in(const CsvRow& row, std::size_t column) const {
    const std::optional<DataSplit> marked = split_named(header_.cells[column]);
    if (const std::optional<bool> truth = truth_in(cell(row, column)); truth && marked)
      return *truth ? *marked : marked == DataSplit::train ? DataSplit::test : DataSplit::train;
    if (const std::optional<DataSplit> split = split_named(cell(row, column))) return *split;
    refuse(row, fmt::format(R"(the split is "{}", and not train, val or test)", printable(cell(row, column))));
  }

  // With a column for each class. A test set may come without labels, as a competition's does.
  std::string marked_class(const CsvRow& row, const std::vector<std::size_t>& columns) const {
    const auto truth = [&](std::size_t i) { return truth_in(cell(row, i)); };
    if (has_header() && columns.size() > 1 && std::ranges::count(columns, std::optional<bool>{}, truth) == 0) {
      if (std::ranges::count(columns, true, truth) != 1) refuse(row, "this row must mark exactly one class");
      return composed(header_.cells[*std::ranges::find(columns, true, truth)]);
    }
    if (split_named(path_.substr(path_.rfind('/') + 1)) == DataSplit::test) return "";
    refuse(row, fmt::format("there is no column {}, nor only a 0 or 1 for each class. data.label_column names the "
                            "column of labels; with "
                            "data.label_tables=[], no table is used",
                            label_columns_[0]));
  }

  // Each in the order of preference.
  Cells file_columns_{"file_name", "filename", "image_path", "filepath", "path",
                      "file",      "image",    "image_name", "image_id", "id"};
  Cells label_columns_{"label", "labels", "class", "class_name", "category", "target"};
  std::string path_;
  NameTest is_image_;
  CsvRow header_{};
  std::vector<CsvRow> rows_;
};

}  // namespace

bool has_word(const std::string& name, std::initializer_list<std::string_view> words) {
  std::string own = " " + lower_case(name) + " ";
  std::ranges::replace_if(
      own, [](char letter) { return letter < 'a' || letter > 'z'; }, ' ');
  return std::ranges::any_of(words, [&](auto word) { return own.find(fmt::format(" {} ", word)) < own.size(); });
}

std::optional<DataSplit> split_named(const std::string& name) {
  const std::array has{has_word(name, {"train", "training"}), has_word(name, {"val", "valid", "validation", "dev"}),
                       has_word(name, {"test", "testing"})};
  if (std::ranges::count(has, true) != 1) return std::nullopt;
  return has[0] ? DataSplit::train : has[1] ? DataSplit::val : DataSplit::test;
}

std::vector<TableRow> read_label_table(const std::string& path, const std::optional<std::string>& label_column,
                                       const NameTest& names_image) {
  return Table(path, label_column, names_image).read();
}

}  // namespace vit
