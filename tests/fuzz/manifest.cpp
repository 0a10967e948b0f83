// A checkpoint's manifest. An input is tried as it is, and behind a checksum that matches it.
#include "lib/checkpoint/manifest.hpp"

#include "tests/fuzz/target.hpp"
#include "tests/support/helpers.hpp"

namespace vit::fuzz {

std::vector<std::string> seeds() {
  const std::string text = format_manifest(
      {.progress = {40, 0x1p15F, 7},
       .slots = {"weight", "velocity"},
       .parts = {{18, 1}, {6, 2}},
       .parameters = {{"a", {3, 3, {{{0, 2}, {0, 3}, 0, 0}, {{2, 3}, {0, 3}, 1, 0}}, {"weight", "velocity"}}},
                      {"b", {1, 3, {{{0, 1}, {0, 3}, 0, 12}}, {"weight"}}}}});
  return {text.substr(text.find(',') + 1)};
}

void try_input(const std::string& bytes) {
  const std::string error = test::input_error([&] { parse_manifest(bytes, "FILE"); });
  require(error == "(no error)" || error.starts_with("FILE: "), "a refusal names the file: " + error);

  const Manifest manifest = parse_manifest(seal_manifest(bytes), "FILE");
  for (const auto& [name, entry] : manifest.parameters) {
    for (const Manifest::Piece& piece : entry.pieces) {
      require(Range{0, entry.rows}.overlap(piece.rows) == piece.rows && piece.rows.size() >= 0 &&
                  Range{0, entry.cols}.overlap(piece.cols) == piece.cols && piece.cols.size() >= 0,
              "a piece lies within its parameter");
      require(piece.offset >= 0 &&
                  piece.offset + piece.size() * std::ssize(entry.slots) <= manifest.parts.at(piece.part).values,
              "a piece lies within its part");
    }
  }
  const std::string written = format_manifest(manifest);
  std::string again;
  test::input_error([&] { again = format_manifest(parse_manifest(written, "FILE")); });
  require(again == written, "a written manifest reads back the same");
}

}  // namespace vit::fuzz
