// Language modelling.
#pragma once

#include <map>

#include "lib/data/task.hpp"

namespace vit {

inline constexpr Index kByteVocabulary = 256;

// A sample is `Config::sequence_length()` tokens, and each token's target is the one after it.
const Task& next_token_prediction();

// The names and the text of the tokenizer's files for an exported model: those of `model.init_from`, or else the
// data's.
std::map<std::string, std::string> tokenizer_files(const Config& config);

}  // namespace vit
