// Language modelling.
#pragma once

#include "lib/data/tokens/splits.hpp"

namespace vit {

// A sample is `Config::sequence_length()` tokens, and each token's target is the one after it.
const Task& next_token_prediction();

const TokenSplits& token_splits(const Data& data);  // which this task has opened

}  // namespace vit
