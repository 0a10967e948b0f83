// Tokens by their position, wherever they come from.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "kernels/interface.hpp"
#include "lib/data/file_set.hpp"
#include "lib/data/tokens/token_file.hpp"

namespace vit {

// Safe from several threads.
class TokenSource : public Interface {
 public:
  virtual void read(Index first, std::span<Index> into, Field field) const = 0;
  virtual std::string place(Index position) const = 0;  // for messages, such as "a.bin: token 7, at byte 14,"
};

// The tokens that are allowed, and why.
struct Vocabulary {
  Index size = 0;
  std::string cause;  // such as "model.vocab_size is 256 (run.yaml:3)"
};

// One split: a run of a source's tokens. Positions count from the start of that run.
struct TokenStream {
  std::shared_ptr<const TokenSource> source;  // may be null if there is no token
  Range range;

  Index size() const { return range.size(); }
  TokenStream part(Range some) const { return {source, {range.begin + some.begin, range.begin + some.end}}; }

  // Throws InputError, naming the file and the place, for a token outside the vocabulary.
  void read(Index first, std::span<Index> into, const Vocabulary& vocabulary) const;
};

// The files' tokens, one file after the other. Only a few files are open at a time. If they are `listed`, in sorted
// order, a read from one that has changed throws.
TokenStream join_files(std::vector<TokenFile> files, std::shared_ptr<const FileSet> listed = {});

// Runs of tokens that count upwards from a random start. They are the same on every machine and for every seed.
TokenStream generate_tokens(Index vocabulary, Index count);

}  // namespace vit
