// The one read of a corpus before a job uses it. The ranks share it, and it also gives the files' fingerprint.
#pragma once

#include "lib/data/file_set.hpp"
#include "lib/data/tokens/stream.hpp"

namespace vit {

// All ranks call this, and throw InputError together for a damaged index, for text that is not UTF-8 and for a token
// outside the vocabulary. `files` are those of `set`, in its order. It returns the largest token.
Index scan_tokens(const std::vector<TokenFile>& files, const FileSet& set, const Vocabulary& vocabulary,
                  const World& world, Index threads);

}  // namespace vit
