// Which files `data.path` stands for, and which split each belongs to. docs/token_data.md has the rules.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "lib/config/config.hpp"

namespace vit {

struct Corpus {
  std::map<std::string, std::optional<DataSplit>> files;  // with the split that each one's path says. Never empty
  std::set<std::string> folders;                          // on the way to them, where their tokenizer may lie
  bool is_text = false;                                   // all files are, or none is
};

// `path` is a folder, a file, or Megatron's prefix. Throws InputError if a file's use or its split would be a guess.
Corpus find_corpus(const std::string& path);

}  // namespace vit
