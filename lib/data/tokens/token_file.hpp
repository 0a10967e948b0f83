// One file of tokens, in Megatron's, llm.c's, NumPy's or nanoGPT's format, or of conversations, or of text.
// docs/token_data.md has the layouts.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lib/base/file.hpp"

namespace vit {

// A file of conversations also marks each token: 1 for a target, and otherwise 0.
enum class Field : std::uint8_t { token, mark };

struct Conversation {
  Index first;  // token, in its stream
  Index tokens;
  Index targets;

  Index positions() const { return tokens - 1; }  // its last token is no input
};

// Where the tokens lie in a file, and how they are stored.
struct TokenFile {
  std::string path;
  Index offset = 0;  // in bytes, of the first token
  Index tokens = 0;
  Index width = 2;  // bytes to a token
  bool is_signed = false;
  Index sequences = 0;  // that Megatron's index lists
  Index conversations = 0;

  Index byte_of(Index token) const { return offset + token * width; }

  // The tokens from `first` on, as they are stored, so they may lie outside any vocabulary.
  void read(const File& file, Index first, std::span<Index> into, Field field = Field::token) const;

  // Throws InputError if their table is damaged. `start` is the place of the file's first token in its stream.
  std::vector<Conversation> list_conversations(Index start) const;

  // Of the tokens in these bytes of the file, which start at a multiple of 8. A negative one counts as a large one.
  Index largest_token(Index start, std::string_view bytes) const;

  // Throws InputError unless the characters that start in these bytes of the file are UTF-8.
  void require_utf8(Index start, std::string_view bytes) const;
};

bool is_text_file(const std::string& path);  // by its name: any but a .bin or a .npy

// Tells the format from the name, the first bytes and an index beside the file. Throws InputError for a file that is
// cut short or is of another kind. The time that it takes does not depend on the file's size. `bits` is the
// width of tokens that have no header and no index.
TokenFile inspect_token_file(const std::string& path, std::optional<Index> bits = {});

// Throws InputError unless each of these sequences of Megatron's index ends where the next one starts.
void check_index(const TokenFile& data, Range sequences);

}  // namespace vit
