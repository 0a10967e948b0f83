#pragma once

#include "lib/nn/attention.hpp"
#include "lib/nn/mixture.hpp"
#include "lib/nn/mlp.hpp"

namespace vit {

struct BlockSpec {
  StreamShape stream;
  AttentionSpec attention;
  MlpSpec mlp;
  std::optional<MixtureSpec> mixture;  // in place of the MLP

  // Gives each dropout of block `number` a random stream of its own.
  void set_dropouts(Index seed, Index number, double hidden, double probabilities, double path);

  double multiplications() const;  // in a forward pass, for each token
};

// A transformer block: stream += attention(norm(stream)), and then stream += mlp(norm(stream)).
LayerSpec block_layer(const BlockSpec& spec, Index number);

}  // namespace vit
