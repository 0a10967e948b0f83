#include "lib/nn/chunk.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace vit {

ModelChunk::ModelChunk(Context& context, std::span<const LayerSpec> layers, std::span<Arena> replay)
    : context_(context), replay_(replay) {
  for (const LayerSpec& spec : layers) {
    context.parameters.begin_layer(spec.block, spec.training);
    context.adapters = spec.adapters;
    layers_.push_back({spec.make(context), spec.is_frozen, spec.follows_frozen,
                       !spec.is_frozen && spec.block && context.parallel.recompute});
  }
}

void ModelChunk::forward(const Pass& pass, const Tensor& stream, Saved& saved) const {
  saved.resize(layers_.size());
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    const auto& [layer, is_frozen, follows_frozen, is_recomputed] = layers_[i];
    if (is_recomputed && pass.training) {
      saved[i].input = pass.tape.take(stream.rows, stream.cols, stream.dtype);
      context_.run(Copy{.from = stream, .to = saved[i].input});
    }
    layer->forward(is_frozen || is_recomputed ? on_replay(pass) : pass, stream, saved[i].record);
  }
}

// One buffer serves all the gradients that layers hand on, since each has read its own before it writes the next.
void ModelChunk::backward(const Pass& pass, const Tensor& d_stream, Saved& saved) const {
  const Arena::Scope scope(context_.scratch());
  Tensor handed;
  Pass own = pass;
  for (std::size_t i = layers_.size(); i-- > 0;) {
    const auto& [layer, is_frozen, follows_frozen, is_recomputed] = layers_[i];
    if (is_frozen) return;  // and so are all before it
    if (is_recomputed) layer->recompute(on_replay(pass), saved[i].input, saved[i].record);
    own.earlier_layers_train = !follows_frozen;
    own.gradient = std::exchange(own.next, {});
    const bool hands_on = i > 0 && !follows_frozen && layer->gradient_operation(pass);
    if (const auto next = hands_on ? layers_[i - 1].layer->gradient_operation(pass) : std::nullopt) {
      if (!handed.given()) handed = context_.scratch().take(d_stream.rows, d_stream.cols, context_.compute);
      own.next = *next;
      own.next.to = handed;
    }
    layer->backward(own, saved[i].record, d_stream);
  }
}

Pass ModelChunk::on_replay(const Pass& pass) const {
  Arena& tape = replay_[context_.slices.index()];
  tape.clear();
  return {.inputs = pass.inputs,
          .samples = pass.samples,
          .training = pass.training,
          .tape = tape,
          .stash = pass.stash,
          .most_samples = pass.most_samples};
}

// The last chunk gives up as many blocks as the head costs, and the other chunks share the rest evenly.
std::vector<Range> cut_into_chunks(std::span<const LayerSpec> layers, Index count) {
  const auto is_block = [](const LayerSpec& layer) { return layer.block.has_value(); };
  const Index first = std::ranges::find_if(layers, is_block) - layers.begin();
  const Index blocks = std::ranges::count_if(layers, is_block);
  double head_cost = 0;
  for (const LayerSpec& layer : layers.subspan(first + blocks)) head_cost += layer.cost;
  const Index head = std::llround(head_cost);
  const Range earlier{first, first + blocks - std::max<Index>(0, (blocks + head) / count - head)};

  std::vector<Range> chunks(count, {earlier.end, std::ssize(layers)});
  for (Index chunk = 0; chunk + 1 < count; ++chunk) chunks[chunk] = earlier.share(count - 1, chunk);
  chunks.front().begin = 0;
  return chunks;
}

}  // namespace vit
