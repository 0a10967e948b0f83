#include "lib/data/tokens/tokenizer.hpp"

#include <filesystem>
#include <nlohmann/json.hpp>

#include "lib/base/error.hpp"
#include "lib/base/file.hpp"
#include "lib/base/json.hpp"
#include "lib/config/run_files.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr Index kLargestFile = Index{1} << 28U;

Json read_json(const std::string& path) { return parse_json_object(read_text(path, kLargestFile), path); }

// Null where there is no such member.
const Json& member(const Json& object, const char* key) {
  static const Json none;
  return object.contains(key) ? object[key] : none;
}

// GPT-2's spelling of bytes: a visible character of Latin-1 stands for itself, and the others take U+0100 onwards.
Json byte_vocabulary() {
  Json vocabulary;
  for (unsigned byte = 0, spare = 0x100; byte < 0x100; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    const unsigned code = visible ? byte : spare++;
    const std::string two_bytes{static_cast<char>(0xC0U | code >> 6U), static_cast<char>(0x80U | (code & 0x3FU))};
    vocabulary[code < 0x80 ? std::string(1, static_cast<char>(code)) : two_bytes] = byte;
  }
  return vocabulary;
}

}  // namespace

FileTexts read_tokenizer_files(const std::string& folder) {
  FileTexts files;
  for (const char* name : kTokenizerFiles) {
    if (const std::string path = fs::path(folder) / name; stamp_of(path)) files[name] = read_text(path, kLargestFile);
  }
  return files;
}

FileTexts byte_tokenizer_files() {
  const Json bytes{{"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}};
  const Json tokenizer{{"version", "1.0"},
                       {"added_tokens", Json::array()},
                       {"pre_tokenizer", bytes},
                       {"decoder", bytes},
                       {"model", {{"type", "BPE"}, {"vocab", byte_vocabulary()}, {"merges", Json::array()}}}};
  const Json settings{{"tokenizer_class", "PreTrainedTokenizerFast"},
                      {"clean_up_tokenization_spaces", false},
                      {"model_input_names", Json::array({"input_ids", "attention_mask"})}};
  return {{kTokenizerJson, tokenizer.dump(2) + "\n"}, {"tokenizer_config.json", settings.dump(2) + "\n"}};
}

std::optional<std::string> find_subword_tokenizer(const std::string& folder) {
  if (std::string path = fs::path(folder) / kTokenizerJson; stamp_of(path)) {
    const Json tokenizer = read_json(path);
    if (member(member(tokenizer, "model"), "vocab") == byte_vocabulary()) return std::nullopt;
    return path;
  }
  for (const char* name : {"vocab.json", "tokenizer.model"}) {
    if (std::string path = fs::path(folder) / name; stamp_of(path)) return path;
  }
  return std::nullopt;
}

bool have_same_vocabulary(const std::string& one, const std::string& other) {
  const std::array files{read_json(one), read_json(other)};
  return member(member(files[0], "model"), "vocab") == member(member(files[1], "model"), "vocab");
}

Index vocabulary_of_tokenizer(const std::string& path) {
  const Json tokenizer = read_json(path);
  const Json& vocabulary = member(member(tokenizer, "model"), "vocab");
  if (!vocabulary.is_structured() || vocabulary.empty()) throw InputError(path + ": it has no model.vocab");
  Index size = 0;
  const auto include = [&](const Json& token) {
    if (!token.is_number_unsigned() || token.get<std::uint64_t>() >= std::uint64_t{kLargestVocabulary})
      throw InputError(path + ": a token's id is not a whole number below " + std::to_string(kLargestVocabulary));
    size = std::max(size, token.get<Index>() + 1);
  };
  if (vocabulary.is_array()) {
    size = std::ssize(vocabulary);  // a Unigram model numbers its tokens by their places
  } else {
    for (const Json& token : vocabulary) include(token);
  }
  for (const Json& token : member(tokenizer, "added_tokens")) include(member(token, "id"));
  return size;
}

}  // namespace vit
