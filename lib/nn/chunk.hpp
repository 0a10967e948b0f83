#pragma once

#include <span>

#include "lib/nn/layer.hpp"

namespace vit {

// Consecutive layers of a model. A pipeline stage holds one chunk, or several under the interleaved schedule.
class ModelChunk {
 public:
  struct SavedLayer {
    std::any record;
    Tensor input;  // a copy of the stream, kept in place of a block's activations when they are recomputed
  };
  using Saved = std::vector<SavedLayer>;

  // `replay` has an arena for each slice, where a layer's activations live only while the layer runs. Frozen layers use
  // it, since backward stops before them. Under `recompute` all blocks do, and backward computes them again.
  ModelChunk(Context& context, std::span<const LayerSpec> layers, std::span<Arena> replay);

  Range inputs_of(Range samples) const { return layers_.front().layer->inputs_of(samples); }

  void forward(const Pass& pass, const Tensor& stream, Saved& saved) const;
  void backward(const Pass& pass, const Tensor& d_stream, Saved& saved) const;

 private:
  struct Entry {
    std::unique_ptr<Layer> layer;
    bool is_frozen;
    bool follows_frozen;
    bool is_recomputed;
  };

  Pass on_replay(const Pass& pass) const;

  Context& context_;
  std::span<Arena> replay_;
  std::vector<Entry> layers_;
};

// Cuts a list of layers into `count` chunks of about equal cost, and returns each one's range of the list. Only blocks
// are dealt out: the layers before them go to the first chunk, and those after them to the last.
std::vector<Range> cut_into_chunks(std::span<const LayerSpec> layers, Index count);

}  // namespace vit
