// Token files. An input's first byte says what the rest is tried as: a .bin alone, Megatron's index, the .bin of such
// an index, a text, or a tokenizer.json.
#include "lib/data/tokens/stream.hpp"
#include "lib/data/tokens/tokenizer.hpp"
#include "tests/fuzz/target.hpp"
#include "tests/support/helpers.hpp"

namespace vit::fuzz {
namespace {

using namespace std::string_literals;

std::string packed(std::initializer_list<Index> numbers, Index width) {
  std::string bytes;
  for (const Index& number : numbers) bytes.append(reinterpret_cast<const char*>(&number), width);
  return bytes;
}

std::string sixteen_bytes() { return packed({1, 2}, 8); }

std::string llmc(Index magic, Index version, Index count) {
  return packed({magic, version, count}, 4) + std::string(1012, '\0') + sixteen_bytes();
}

// Of sixteen bytes, as two sequences.
std::string index_of(char type, Index width) {
  return "MMIDIDX\0\0"s + packed({1}, 8) + type + packed({2, 3}, 8) + packed({8 / width, 8 / width}, 4) +
         packed({0, 8, 0, 1, 2}, 8);
}

// What was accepted fills the file, and every token can be read.
void check(const std::string& path) {
  const TokenFile file = inspect_token_file(path);
  check_index(file, {0, file.sequences});
  require(file.byte_of(file.tokens) == File::open(path).size(), "the tokens end where the file does");
  const TokenStream stream = join_files({file});
  std::vector<Index> tokens(stream.size());
  require(test::input_error([&] { stream.source->read(0, tokens, Field::token); }) == "(no error)",
          "the tokens can be read");
  const std::string bytes = read_text(path, file.byte_of(file.tokens));
  if (is_text_file(path)) file.require_utf8(0, bytes);
  const Index largest = std::min(file.largest_token(0, bytes), kLargestVocabulary);
  const auto is_covered = [&](Index token) { return token <= largest || largest == kLargestVocabulary; };
  require(std::ranges::all_of(tokens, is_covered), "no token is above the largest");
}

}  // namespace

std::vector<std::string> seeds() {
  return {"0" + packed({1, 2, 3, 4}, 2),
          "0" + llmc(20240520, 1, 8),
          "0" + llmc(20240801, 7, 4),
          "0\x93NUMPY\1\0\x3E\0{'descr': '<u2', 'fortran_order': False, 'shape': (2, 4), }  \n"s + sixteen_bytes(),
          "1" + index_of(2, 1),
          "1" + index_of(8, 2),
          "1" + index_of(4, 4),
          "2" + sixteen_bytes(),
          "3First Citizen:\n",
          R"(4{"model": {"vocab": {"a": 0, "b": 1}}, "added_tokens": [{"id": 2, "content": "c"}]})",
          R"(4{"model": {"vocab": [["a", -1.5], ["b", -2]]}})"};
}

void try_input(const std::string& bytes) {
  static const test::TempFolder folder;
  if (bytes.empty()) throw InputError("there is no first byte");
  const std::string rest = bytes.substr(1);
  try {
    switch (bytes[0]) {
      case '1':
      case '2':
        folder.write("indexed.idx", bytes[0] == '1' ? rest : index_of(5, 8));
        return check(folder.write("indexed.bin", bytes[0] == '1' ? sixteen_bytes() : rest));
      case '3': return check(folder.write("text.txt", rest));
      case '4': {
        Tokenizer tokenizer = Tokenizer::read(folder.write(kTokenizerJson, rest));
        tokenizer.pin(2);
        require(!tokenizer.gives_bytes(), "only the tokenizer of bytes passes as that");
        return require(tokenizer.size() > 0, "a vocabulary has a token");
      }
      default: return check(folder.write("alone.bin", rest));
    }
  } catch (const InputError& error) {
    require(std::string(error.what()).starts_with(folder.path()), "a refusal names the file: "s + error.what());
    throw;
  }
}

}  // namespace vit::fuzz
