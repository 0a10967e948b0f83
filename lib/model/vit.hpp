#pragma once

#include <optional>
#include <span>
#include <vector>

#include "lib/model/block.hpp"
#include "lib/model/embedding.hpp"
#include "lib/model/head.hpp"

namespace vit {

// The blocks of each chunk of a rank's pipeline stage.
std::vector<Range> chunk_layers(const Config& config, const Place& place);

// Consecutive blocks of the Vision Transformer, with the embedding if they are the first and the head if the last.
// Forward changes the residual stream in place, and backward its gradient.
class Vit {
 public:
  struct Saved {
    Embedding::Saved embedding;
    std::vector<Block::Saved> blocks;
    std::vector<Tensor> inputs;  // of the blocks, in their place, when they are recomputed
    Head::Saved head;
  };

  // With a `replay` arena for each slice, a block's activations live there, and only while it runs: backward computes
  // them again.
  Vit(Context& context, const Config& config, Range layers, std::span<Arena> replay);

  Range images_of(Range samples) const { return embedding_ ? embedding_->images_of(samples) : Range{}; }

  void forward(const Pass& pass, const Tensor& stream, Saved& saved) const;
  void backward(const Pass& pass, const Tensor& d_stream, const Saved& saved) const;

 private:
  Pass on_replay(const Pass& pass) const;

  Context& context_;
  std::span<Arena> replay_;
  std::optional<Embedding> embedding_;
  std::vector<Block> blocks_;
  std::optional<Head> head_;
};

std::vector<Vit> make_chunks(Context& context, const Config& config, std::span<Arena> replay);

// The parameters of each pipeline stage, without building them.
std::vector<std::vector<ParameterSpec>> list_parameters(const Config& config, const Mesh& mesh);

}  // namespace vit
