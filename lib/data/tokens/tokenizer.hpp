// What the trainer needs to know of Hugging Face's tokenizers. It never runs one.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "lib/data/listing.hpp"

namespace vit {

inline constexpr Index kLargestVocabulary = Index{1} << 24U;  // the limit of model.vocab_size
inline constexpr const char* kTokenizerJson = "tokenizer.json";

// Those of kTokenizerFiles that the folder has.
FileTexts read_tokenizer_files(const std::string& folder);

// A tokenizer that gives byte b of UTF-8 text the token b.
FileTexts byte_tokenizer_files();

// The path of the folder's tokenizer, if it has one that does anything else.
std::optional<std::string> find_subword_tokenizer(const std::string& folder);

// Whether two tokenizer.json files give their tokens the same numbers. Tokens that were added later do not count.
bool have_same_vocabulary(const std::string& one, const std::string& other);

// The largest token of a tokenizer.json, plus one.
Index vocabulary_of_tokenizer(const std::string& path);

}  // namespace vit
