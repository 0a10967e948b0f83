#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace vit {

// Text in left-aligned columns.
class Table {
 public:
  explicit Table(const std::vector<std::string>& header) : widths_(header.size()) { add(header); }

  void add(const std::vector<std::string>& row) {
    for (std::size_t i = 0; i < row.size(); ++i) widths_.at(i) = std::max(widths_.at(i), width(row[i]));
    rows_.push_back(row);
  }

  std::string text() const {
    std::string text;
    for (const auto& row : rows_) {
      for (std::size_t i = 0; i < row.size(); ++i) text.append(row[i]).append(widths_[i] - width(row[i]) + 2, ' ');
      text.erase(text.find_last_not_of(' ') + 1) += '\n';
    }
    return text;
  }

 private:
  static std::size_t width(const std::string& utf8) {
    return std::ranges::count_if(utf8, [](unsigned char byte) { return (byte & 0xC0U) != 0x80U; });
  }

  std::vector<std::size_t> widths_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace vit
