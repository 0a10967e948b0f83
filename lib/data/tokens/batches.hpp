// Makes batches of `Config::sequence_length()` inputs a sample, whose targets lie one token further on.
#pragma once

#include "lib/data/tokens/splits.hpp"

namespace vit {

// Plain text is cut into windows. Training leaves out the short one at the end, and evaluation pads it.
Index count_windows(Index tokens, Index length, Phase phase);

std::unique_ptr<BatchSource> token_batches(const TokenSplits& data, const Vocabulary& vocabulary, const Config& config,
                                           Phase phase);

// As Data::prompts. Of a conversation it takes what comes before its first target.
std::vector<Tokens> held_out_prompts(const TokenSplits& data, const Vocabulary& vocabulary, const Config& config);

}  // namespace vit
