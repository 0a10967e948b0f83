// What the trainer needs to know of Hugging Face's tokenizers. It never encodes text.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "lib/data/listing.hpp"

namespace vit {

inline constexpr Index kLargestVocabulary = Index{1} << 24U;  // the limit of model.vocab_size
inline constexpr Index kByteVocabulary = 256;
inline constexpr const char* kTokenizerJson = "tokenizer.json";
inline constexpr const char* kChatTemplates = "additional_chat_templates";  // a folder

class Tokenizer {
 public:
  Tokenizer() = default;  // none
  Tokenizer(FileTexts files, std::string origin);

  static Tokenizer read(const std::string& path);   // a folder, which need not have one, or a tokenizer.json
  static Tokenizer named_by(const Config& config);  // `data.tokenizer`'s, if that is set. Throws InputError
  static Tokenizer of_bytes();                      // gives byte b of UTF-8 text the token b

  // `data.tokenizer`'s, joined with that of the model in `folder` if there is one. Throws InputError unless it fits.
  static Tokenizer without_data(const Config& config, const std::string& folder);

  bool exists() const { return !files_.empty(); }
  const FileTexts& files() const { return files_; }
  const std::string& origin() const { return origin_; }

  // Its largest token plus one. It is 0 if the files do not tell, as SentencePiece's do not.
  Index size() const { return tokens_.empty() ? 0 : tokens_.rbegin()->first + 1; }

  bool gives_bytes() const;
  std::optional<Index> special_token(const std::string& role) const;  // such as "eos_token"

  std::string decode(std::span<const std::int32_t> tokens) const;  // for people to read. It need not be UTF-8

  // Makes it load as it is in any model's folder, where transformers would fill the gaps from that model's family.
  // `last_token` ends the data, so it is the end token if it is a special one and no other is named.
  void pin(std::optional<Index> last_token);

  // The tokenizer for a model that knows `other`'s tokens and now learns these. Throws InputError if the two number
  // their tokens differently.
  Tokenizer joined_with(const Tokenizer& other) const;

 private:
  std::string special_text(const std::string& role) const;
  std::optional<Index> first_conflict_with(const Tokenizer& other) const;  // a token may take a free or spare number

  FileTexts files_;
  std::string origin_;
  bool spells_bytes_ = true;   // as GPT-2 does
  bool marks_spaces_ = false;  // as SentencePiece does. With neither, tokens are words
  std::map<Index, std::string> tokens_;
  std::set<Index> added_;  // the special tokens, and others that were added after it was trained
};

}  // namespace vit
