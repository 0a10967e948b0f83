// From files of conversations to the samples that a job trains on and scores.
#pragma once

#include "lib/data/tokens/splits.hpp"
#include "lib/data/tokens/survey.hpp"

namespace vit {

// Holds some out if there is no file to score, settles the keys that follow, and packs both splits. Throws InputError
// if one is too long and the config does not say what to do.
void pack_conversations(TokenSplits& data, const Survey& survey, const Config& given, const DataRequest& request);

std::vector<Index> marks_of(const TokenStream& stream, const Conversation& conversation);

}  // namespace vit
