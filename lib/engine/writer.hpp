#pragma once

#include "lib/engine/evaluation.hpp"
#include "lib/engine/run.hpp"

namespace vit {

// Continues held-out prompts with the likeliest token, until one that ends a text. Each token takes a whole forward
// pass, so it needs no cache and works on every layout. All ranks make the same calls.
class Writer {
 public:
  explicit Writer(Run& run);

  std::vector<WrittenSample> write(const StopCheck& stop);  // only rank 0 gets their texts

 private:
  // A text that is being written, and its place in a batch.
  struct Draft {
    Tokens tokens;
    Index sample;
    Range room;  // of that sample's positions
    bool has_ended = false;
  };

  void add_tokens(std::span<Draft> drafts);

  Run& run_;
  std::vector<Tokens> prompts_;
  std::vector<Index> end_tokens_;
  std::function<std::string(const Tokens&)> decode_;
};

}  // namespace vit
