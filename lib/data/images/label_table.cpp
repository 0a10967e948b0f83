#include "lib/data/images/label_table.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>
#include <span>
#include <sstream>
#include <utility>

#include "lib/base/csv.hpp"
#include "lib/base/error.hpp"
#include "lib/base/file.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"
#include "lib/base/unicode.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;
using Names = std::span<const std::string_view>;

constexpr Index kLargestTable = Index{256} << 20U;

// In the order of preference.
constexpr std::array<std::string_view, 10> kFileColumns{"file_name", "filename", "image_path", "filepath", "path",
                                                        "file",      "image",    "image_name", "image_id", "id"};
constexpr std::array<std::string_view, 6> kLabelColumns{"label", "labels", "class", "class_name", "category", "target"};

[[noreturn]] void refuse(const std::string& path, Index line, const std::string& cause) {
  throw InputError(fmt::format("{}:{}: {}", path, line, cause));
}

std::optional<std::size_t> find_column(const std::string& path, CsvRow header, Names names) {
  for (std::string& cell : header.cells) std::ranges::replace(cell = lower_case(cell), ' ', '_');
  for (const std::string_view name : names) {
    const auto count = std::ranges::count(header.cells, name);
    if (count > 1) refuse(path, header.line, fmt::format("two columns are called {}", name));
    if (count == 1) return std::ranges::find(header.cells, name) - header.cells.begin();
  }
  return std::nullopt;
}

// The header is the first line that has both columns, under any separator. Titles, or Excel's `sep=`, may stand above
// it.
std::vector<CsvRow> parse_from_header(std::string_view text, const std::string& path) {
  constexpr Index kMostTitleLines = 20;
  for (std::size_t start = 0, above = 0; start < text.size() && above <= kMostTitleLines; ++above) {
    const std::size_t end = std::min(text.find('\n', start), text.size());
    std::string line(text.substr(start, end - start));
    std::erase(line, '"');
    for (const char separator : {',', ';', '\t'}) {
      const std::vector<CsvRow> cells = parse_csv(std::string(above, '\n') + line, separator, path);
      if (!cells.empty() && find_column(path, cells[0], kFileColumns) && find_column(path, cells[0], kLabelColumns))
        return parse_csv(std::string(above, '\n').append(text.substr(start)), separator, path);
    }
    start = end + 1;
  }
  return {};
}

// As a table of two columns, with its header.
std::vector<CsvRow> parse_json_lines(const std::string& text, const std::string& path) {
  std::vector<CsvRow> rows{{0, {"file_name", "label"}}};
  std::istringstream lines(text);
  Index number = 1;
  for (std::string line; std::getline(lines, line); ++number) {
    if (line.find_first_not_of(" \t") == std::string::npos) continue;
    const nlohmann::json json = parse_json_object(line, fmt::format("{}:{}", path, number));
    if (rows.size() == 1 && !json.contains("label")) return {};
    CsvRow& row = rows.emplace_back(CsvRow{number});
    for (const char* name : {"file_name", "label"}) {
      const nlohmann::json value = json.value(name, nlohmann::json());
      if (value.is_structured()) refuse(path, number, fmt::format("{} must be a single value", name));
      row.cells.push_back(value.is_string() ? value.get<std::string>() : value.is_null() ? "" : value.dump());
    }
  }
  return rows;
}

// Finds images by how tables name them.
class ImageIndex {
 public:
  ImageIndex(const std::vector<std::string>& images, const std::string& folder) : images_(images) {
    for (Index i = 0; i < std::ssize(images); ++i) {
      for (const std::string& name : {composed(images[i]), composed(fs::path(images[i]).replace_extension())}) {
        for (std::size_t start = 0; start != std::string::npos; start = after_slash(name, start))
          by_end_[name.substr(start)].insert(i);
      }
      by_path_[composed(images[i].substr(folder.size()))] = i;
    }
  }

  // Of several images, one that lies higher than all the others is meant.
  std::vector<Index> find(const std::string& name) const {
    if (const auto found = by_end_.find(name); found != by_end_.end()) {
      const auto depth = [&](Index i) { return std::ranges::count(images_[i], '/'); };
      std::vector<Index> highest(found->second.begin(), found->second.end());
      std::erase_if(highest,
                    [&, least = depth(std::ranges::min(highest, {}, depth))](Index i) { return depth(i) > least; });
      return highest;
    }
    // A path from another machine ends in the image's whole path within the folder.
    for (std::size_t start = 0; start != std::string::npos; start = after_slash(name, start)) {
      if (const auto found = by_path_.find(name.substr(start)); found != by_path_.end()) return {found->second};
    }
    return {};
  }

 private:
  static std::size_t after_slash(const std::string& name, std::size_t start) {
    const std::size_t slash = name.find('/', start);
    return slash == std::string::npos ? slash : slash + 1;
  }

  const std::vector<std::string>& images_;
  std::map<std::string, std::set<Index>> by_end_;
  std::map<std::string, Index> by_path_;
};

}  // namespace

std::optional<LabelTable> LabelTable::read(const std::string& path) {
  const std::string text = decode_text(read_text(path, kLargestTable), path);
  const bool has_header = !path.ends_with(".txt");  // Tiny-ImageNet's has none
  std::vector<CsvRow> rows = path.ends_with(".jsonl") ? parse_json_lines(text, path)
                             : has_header             ? parse_from_header(text, path)
                                                      : parse_csv(text, '\t', path);
  if (!has_header) rows.insert(rows.begin(), {0, {"file", "label"}});
  if (rows.empty()) return std::nullopt;
  const auto header = rows.begin();
  const std::optional<std::size_t> file_column = find_column(path, *header, kFileColumns);
  const std::optional<std::size_t> label_column = find_column(path, *header, kLabelColumns);
  if (!file_column || !label_column) return std::nullopt;
  const std::size_t file = *file_column;
  const std::size_t label = *label_column;

  const std::optional<std::size_t> split = find_column(path, *header, std::array<std::string_view, 1>{"split"});

  LabelTable table{path};
  for (CsvRow& row : std::span(header + 1, rows.end())) {
    if (has_header && row.cells.size() > header->cells.size() &&
        !std::all_of(row.cells.begin() + std::ssize(header->cells), row.cells.end(), std::mem_fn(&std::string::empty)))
      refuse(path, row.line, "this row has more cells than the header; a cell that holds the separator needs quotes");
    row.cells.resize(header->cells.size());
    if (row.cells == header->cells) continue;  // as in tables that were joined
    if (!is_utf8(row.cells[file]) || !is_utf8(row.cells[label]))
      refuse(path, row.line, "this text is not UTF-8, so its accents are ambiguous; save the table as CSV UTF-8");
    std::ranges::replace(row.cells[file], '\\', '/');
    if (row.cells[file].starts_with("./")) row.cells[file].erase(0, 2);
    table.rows.push_back(
        {row.line, composed(row.cells[file]), composed(row.cells[label]), split ? row.cells[*split] : ""});
  }
  return table;
}

ImagesByClass LabelTable::label(const FolderTree& folder, bool may_lack, LeftOut& left_out) const {
  const std::vector<std::string> images = folder.all_images();
  const ImageIndex index(images, folder.path);
  std::vector<const Row*> row_of(images.size());
  for (const Row& row : rows) {
    std::vector<Index> found = index.find(row.file);
    if (found.size() > 1 && index.find(row.split + "/" + row.file).size() == 1)
      found = index.find(row.split + "/" + row.file);
    const std::string name = '"' + printable(row.file) + '"';
    if (row.file.empty()) refuse(path, row.line, "this row names no file");
    if (found.empty() && !may_lack)
      refuse(path, row.line, "there is no image " + name + "; with data.skip_broken_images, such rows are left out");
    if (found.size() > 1) {
      refuse(path, row.line,
             fmt::format("{} may be {} or {}", name, printable(images[found[0]]), printable(images[found[1]])));
    }
    if (found.empty()) {
      left_out.add(row.file, "that " + path + " names and that are not there");
      continue;
    }
    const Row* earlier = std::exchange(row_of[found[0]], &row);
    if (earlier != nullptr && earlier->label != row.label)
      refuse(path, row.line,
             fmt::format("{} has another label in line {}, and an image takes one", name, earlier->line));
  }
  ImagesByClass classes;
  for (std::size_t i = 0; i < images.size(); ++i) {
    const bool has_label = row_of[i] != nullptr && !row_of[i]->label.empty();
    has_label ? classes[row_of[i]->label].push_back(images[i]) : left_out.add(images[i], "without a label in " + path);
  }
  return classes;
}

}  // namespace vit
