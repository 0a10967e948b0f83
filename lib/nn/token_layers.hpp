// The first and the last layer of a language model.
#pragma once

#include "lib/nn/dropout.hpp"
#include "lib/parallel/norm.hpp"

namespace vit {

// A vector for each token of the vocabulary.
struct TableSpec {
  std::string name;
  Index vocabulary;
  double deviation;
  bool tied;  // the embedding and the head then give the same spec
};

struct TokenEmbeddingSpec {
  StreamShape stream;
  TableSpec table;
  Index padding_token = -1;    // gets no gradient from lookups
  std::string positions_name;  // of a learned table of positions, if there is one
  Index positions = 0;         // its rows
  DropoutSpec dropout;
};

struct TokenHeadSpec {
  StreamShape stream;
  NormSpec norm;
  TableSpec table;
  double label_smoothing;
};

// stream = dropout(table[token] + positions).
std::unique_ptr<Layer> make_token_embedding(Context& context, const TokenEmbeddingSpec& spec);

// The cross-entropy of each next token, with logits = norm(stream) table'.
std::unique_ptr<Layer> make_token_head(Context& context, const TokenHeadSpec& spec);

}  // namespace vit
