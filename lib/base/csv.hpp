// Tables as spreadsheets save and open them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kernels/range.hpp"

namespace vit {

struct CsvRow {
  Index line;
  std::vector<std::string> cells;  // without quotes, and without the spaces around them
};

// Lines end in LF, and empty rows are left out. Throws InputError, naming `source`, if a quote is never closed.
std::vector<CsvRow> parse_csv(std::string_view text, char separator, const std::string& source);

// Quoted. What a spreadsheet would run as a formula gets `guard` in front of it.
std::string csv_cell(std::string_view text, std::string_view guard = "'");

}  // namespace vit
