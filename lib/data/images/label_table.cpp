#include "lib/data/images/label_table.hpp"

#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <span>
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
  if (is_among(word, {"1", "true", "yes", "y"})) return true;
  return is_among(word, {"0", "false", "no", "n"}) ? std::optional(false) : std::nullopt;
}

bool is_numeral(const std::string& text) { return text.find_first_not_of("-0123456789") == std::string::npos; }
bool has_digit(const std::string& text) { return text.find_first_of("0123456789") != std::string::npos; }

bool is_measure(const std::string& column) {
  return has_word(column, {"width", "height", "w", "h", "size", "filesize", "bytes", "channels", "md", "sha", "hash",
                           "checksum", "url", "license"});
}

// Numbers may match files' names by chance, so they do not count.
bool json_is_about_images(const std::string& text, const NameTest& names_image) {
  std::istringstream parts(text);
  for (std::string part; std::getline(parts, part, '"');) {
    const std::string name = part.substr(part.find_last_of("/\\") + 1);
    const bool may_be_file = has_image_ending(name) || (has_digit(name) && !is_numeral(name));
    if (part == "label" || (may_be_file && is_utf8(name) && names_image(composed(name)))) return true;
  }
  return false;
}

class TableFile {
 public:
  TableFile(std::string path, const std::optional<std::string>& label_column, const NameTest& names_image)
      : path_(std::move(path)),
        name_(path_.substr(path_.rfind('/') + 1)),
        is_image_([&](const std::string& text) { return has_image_ending(text) || names_image(file_in(text)); }) {
    if (label_column) label_columns_ = {plain(*label_column)};
    const std::string text = decode_text(read_text(path_, kLargestTable), path_);
    if (ending_of(path_) == ".jsonl") {
      parse_json_lines(text);
    } else if (!parse(text, 2) && !parse(with_tabs(text), 2) && !parse(text, 1)) {
      std::string bare = text;
      std::erase(bare, '"');
      const std::size_t mark = bare.find_first_of(",;\t|\n");
      const bool is_list = mark > bare.size() || bare[mark] == '\n';
      const std::vector<CsvRow> rows = parse_csv(is_list ? with_tabs(bare) : bare, is_list ? '\t' : bare[mark], path_);
      if (!rows.empty()) require_no_labels(rows[0], std::span(rows).subspan(1));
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
    if (!file) require_no_labels(header_, rows_);
    if (!file || (!label && is_log(header_))) return {};
    const std::vector<std::size_t> splits = split_columns(*file, label);
    std::vector<std::size_t> others;
    for (std::size_t i = 0; i < header_.cells.size(); ++i) {
      if (i != file && std::ranges::count(splits, i) == 0 && !(has_header() && header_.cells[i].empty()))
        others.push_back(i);
    }
    const bool has_boxes = name_ == "val_annotations.txt";  // Tiny-ImageNet's, after the label
    if (!has_header() && (others.size() == 1 || (has_boxes && !others.empty()))) label = others[0];
    if (!has_header() && ending_of(name_) == ".lst" && *file == 2 && others.size() == 2) label = 1;  // MXNet's
    const bool has_only_measures =
        !others.empty() && std::ranges::all_of(others, [&](std::size_t i) { return is_measure(header_.cells[i]); });
    if (!label && splits.empty() && !split_named(name_) && has_only_measures) return {};

    std::vector<TableRow> rows;
    for (const CsvRow& row : rows_) {
      TableRow& own = rows.emplace_back(TableRow{row.line, file_in(cell(row, *file))});
      if (!splits.empty()) own.split = split_in(row, splits);
      if (label || !others.empty()) own.label = label ? label_in(cell(row, *label)) : marked_class(row, others);
      const std::string name = own.label.value_or("");
      if (!is_utf8(own.file + name)) refuse(row, "this text is not UTF-8, so it is ambiguous; save it as CSV UTF-8");
      const bool has_numbers = name.find(' ') < name.size() && name.find_first_not_of("-0123456789. ") > name.size();
      const bool is_error = name.starts_with('#') && name.find_first_of("!?") == name.size() - 1;  // a spreadsheet's
      if (has_numbers || is_error || name.find_first_of("[{") == 0 || name.find_first_of("\t\n\x1b") < name.size())
        refuse(row, fmt::format(R"("{}" is not one label)", printable(name)));
    }
    forget_placeholders(rows);
    forget_minus_one(rows);
    return rows;
  }

 private:
  bool has_header() const { return header_.line > 0; }

  [[noreturn]] void refuse(const CsvRow& row, const std::string& cause) const {
    throw InputError(fmt::format("{}:{}: {}", path_, row.line, cause));
  }

  bool is_log(const CsvRow& header) const { return find(header, {"epoch", "step"}).has_value(); }

  // A table that names no image may be a log or a list of classes. But in those, the rows do not share a few labels.
  void require_no_labels(const CsvRow& header, std::span<const CsvRow> rows) const {
    if (is_log(header) || has_word(name_, {"log", "history"})) return;
    const bool is_of_images = is_named_as_table(name_) || split_named(name_) || find(header, file_columns_);
    for (std::size_t i = 0; i < std::min(header.cells.size(), kMostColumns); ++i) {
      if (header.cells.size() < 2 || is_measure(header.cells[i])) continue;
      if (!is_of_images && i != find(header, label_columns_)) continue;
      std::set<std::string> labels;
      for (const CsvRow& row : rows) labels.insert(label_in(cell(row, i)));
      std::erase_if(labels, [](const std::string& label) { return label.empty() || label.find('.') < label.size(); });
      if (labels.size() > 1 && 2 * labels.size() <= rows.size())
        refuse(header, "this table seems to give labels, but names no image. With data.label_tables=[], none is used");
    }
  }

  // These stand for no label among numbers. Among names, they may be classes.
  void forget_placeholders(std::vector<TableRow>& rows) const {
    const auto is_placeholder = [](const TableRow& row) {
      return row.label == "None" || is_among(lower_case(row.label.value_or("")), {"?", "inf", "-inf", "infinity"});
    };
    const bool has_names = std::ranges::any_of(
        rows, [&](const TableRow& row) { return !is_placeholder(row) && !is_numeral(row.label.value_or("")); });
    for (TableRow& row : rows) {
      if (!is_placeholder(row)) continue;
      if (has_names) {
        refuse({row.line},
               fmt::format(R"("{}" may be a class or no label; rename the class, or leave such cells empty)",
                           row.label.value_or("")));
      }
      row.label = "";
    }
  }

  // -1 stands for no label, unless the classes are signs.
  void forget_minus_one(std::vector<TableRow>& rows) const {
    std::set<std::optional<std::string>> labels{""};
    for (const TableRow& row : rows) labels.insert(row.split == DataSplit::test && row.label == "-1" ? "" : row.label);
    if (labels == decltype(labels){"", "-1", "1"}) return;
    if (labels == decltype(labels){"", "-1", "0", "1"})
      throw InputError(path_ + ": -1 may be a class or no label; rename the class, or leave such cells empty");
    for (TableRow& row : rows) row.label = row.label == "-1" ? "" : row.label;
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

  // Such a column has a usual name, or flags the split that its name says, or has mostly the names of splits.
  std::vector<std::size_t> split_columns(std::size_t file, Column label) const {
    if (const Column only = find(header_, {"split"})) return {*only};
    std::vector<std::size_t> found;
    for (std::size_t i = 0; i < header_.cells.size(); ++i) {
      if (i == file || i == label) continue;
      std::map<std::string, Index> counts;
      for (const CsvRow& row : rows_) ++counts[cell(row, i)];
      counts.erase("");
      Index votes = 0;
      for (const auto& [text, count] : counts) {
        const bool is_id = text.find('/') < text.size() || (count == 1 && has_digit(text));
        votes += !is_id && SplitName(text).is_plain() ? count : -count;
      }
      const bool is_usual = is_among(SplitName(header_.cells[i]).other_words, {"partition ", "subset "});
      const bool has_flags =
          std::ranges::all_of(counts, [](const auto& one) { return truth_in(one.first).has_value(); });
      if (is_usual || votes > 0 || (has_flags && !counts.empty() && flags_split(i, label))) found.push_back(i);
    }
    return found;
  }

  // For a column of truths. With no column of labels, it may be one of those for each class.
  bool flags_split(std::size_t column, Column label) const {
    const std::string& text = header_.cells[column];
    const SplitName name(text);
    if (!name.split()) return false;
    if (is_among(name.other_words, {"is ", "in ", "is in ", "for ", "use for ", "flag "})) return true;
    if (!label && header_.cells.size() > 2) return false;
    if (name.is_plain() && plain(text) != "valid") return true;
    refuse(header_,
           fmt::format(R"(the column "{}" may mark a split; rename it, as in is_test, or add a column "split")",
                       printable(text)));
  }

  // Each column rules some splits out.
  DataSplit split_in(const CsvRow& row, const std::vector<std::size_t>& columns) const {
    std::vector left{DataSplit::train, DataSplit::test, DataSplit::val};
    for (const std::size_t column : columns) {
      const std::string text = cell(row, column);
      const std::optional<DataSplit> named = split_named(text);
      const std::optional<DataSplit> split = named ? named : split_named(header_.cells[column]);
      const std::optional<bool> truth = named ? true : truth_in(text);
      if (!split || !truth)
        refuse(row, fmt::format(R"(the split is "{}", and not train, val or test)", printable(text)));
      std::erase_if(left, [&](DataSplit one) { return (one == split) != truth; });
    }
    if (left.empty()) refuse(row, R"(its columns disagree on the split; call the one that counts "split")");
    return left[0];
  }

  // With a column for each class. A test set may come without labels, as a competition's does.
  std::string marked_class(const CsvRow& row, const std::vector<std::size_t>& columns) const {
    const auto truth = [&](std::size_t i) { return truth_in(cell(row, i)); };
    if (has_header() && columns.size() > 1 && std::ranges::count(columns, std::optional<bool>{}, truth) == 0) {
      if (std::ranges::count(columns, true, truth) != 1) refuse(row, "this row must mark exactly one class");
      return composed(header_.cells[*std::ranges::find(columns, true, truth)]);
    }
    if (split_named(name_) == DataSplit::test) return "";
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
  std::string name_;
  NameTest is_image_;
  CsvRow header_{};
  std::vector<CsvRow> rows_;
};

}  // namespace

bool is_read_as_table(const std::string& name) {
  return is_among(ending_of(name), {".csv", ".tsv", ".jsonl", ".txt", ".lst"});
}

bool may_be_table(const std::string& name) {
  const bool is_packed = is_among(ending_of(name), {".gz", ".bz2", ".xz", ".zst", ".zip", ".7z"});
  return is_read_as_table(is_packed ? name.substr(0, name.rfind('.')) : name) ||
         is_among(ending_of(name), {".json", ".xlsx", ".xls", ".ods", ".parquet", ".feather", ".mat"});
}

bool must_name_images(const std::string& name) {
  return SplitName(name).is_plain() || has_word(name, {"split"}) || lower_case(name).starts_with("metadata.");
}

bool is_named_as_table(const std::string& name) {
  return has_word(name, {"label", "labels", "annotations"}) || must_name_images(name);
}

std::vector<TableRow> read_label_table(const std::string& path, const std::optional<std::string>& label_column,
                                       const NameTest& names_image) {
  if (is_read_as_table(path) || !may_be_table(path)) return TableFile(path, label_column, names_image).read();
  if (ending_of(path) == ".json" && !json_is_about_images(read_text(path, kLargestTable), names_image)) return {};
  throw InputError(path +
                   ": a table is read only as CSV, TSV, JSON Lines or a list. To choose the tables yourself, list them "
                   "in data.label_tables");
}

}  // namespace vit
