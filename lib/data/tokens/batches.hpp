// Cuts a stream into windows of `Config::sequence_length()` inputs, whose targets lie one token further on.
#pragma once

#include "lib/config/config.hpp"
#include "lib/data/loader.hpp"
#include "lib/data/tokens/stream.hpp"

namespace vit {

// Training leaves out the short window at the end, and evaluation pads it.
Index count_windows(Index tokens, Index length, Phase phase);

std::unique_ptr<BatchSource> token_batches(const TokenStream& stream, const Vocabulary& vocabulary,
                                           const Config& config, Phase phase);

}  // namespace vit
