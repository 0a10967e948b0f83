#include "lib/model/vit.hpp"

namespace vit {

std::vector<Range> chunk_layers(const Config& config, const Place& place) {
  const Index stages = place.mesh().size(Axis::pp);
  const Index parts = stages * config.parallel.virtual_pp_size;
  std::vector<Range> chunks;
  for (Index part = place.coordinate(Axis::pp); part < parts; part += stages)
    chunks.push_back(Range{0, config.model.num_hidden_layers}.share(parts, part));
  return chunks;
}

Vit::Vit(Context& context, const Config& config, Range layers, std::span<Arena> replay)
    : context_(context), replay_(replay) {
  if (layers.begin == 0) embedding_.emplace(context, config);
  blocks_.reserve(layers.size());
  for (Index layer = layers.begin; layer < layers.end; ++layer) blocks_.emplace_back(context, config, layer);
  if (layers.end == config.model.num_hidden_layers) head_.emplace(context, config);
}

void Vit::forward(const Pass& pass, const Tensor& stream, Saved& saved) const {
  saved.blocks.resize(blocks_.size());
  saved.inputs.resize(blocks_.size());
  if (embedding_) embedding_->forward(pass, stream, saved.embedding);
  for (std::size_t i = 0; i < blocks_.size(); ++i) {
    if (replay_.empty()) {
      saved.blocks[i] = blocks_[i].forward(pass, stream);
    } else {
      saved.inputs[i] = pass.tape.take(stream.rows, stream.cols, stream.dtype);
      context_.run(Copy{.from = stream, .to = saved.inputs[i]});
      blocks_[i].forward(on_replay(pass), stream);
    }
  }
  if (head_) saved.head = head_->forward(pass, stream);
}

void Vit::backward(const Pass& pass, const Tensor& d_stream, const Saved& saved) const {
  if (head_) head_->backward(pass, saved.head, d_stream);
  for (std::size_t i = blocks_.size(); i-- > 0;) {
    const Block& block = blocks_[i];
    block.backward(pass, replay_.empty() ? saved.blocks[i] : block.recompute(on_replay(pass), saved.inputs[i]),
                   d_stream);
  }
  if (embedding_) embedding_->backward(pass, saved.embedding, d_stream);
}

Pass Vit::on_replay(const Pass& pass) const {
  Arena& tape = replay_[context_.slices.index()];
  tape.clear();
  return {pass.inputs, pass.samples, pass.training, tape, pass.stash};
}

std::vector<Vit> make_chunks(Context& context, const Config& config, std::span<Arena> replay) {
  std::vector<Vit> chunks;
  for (const Range& layers : chunk_layers(config, context.place)) chunks.emplace_back(context, config, layers, replay);
  return chunks;
}

std::vector<std::vector<ParameterSpec>> list_parameters(const Config& config, const Mesh& mesh) {
  std::vector<std::vector<ParameterSpec>> stages(mesh.size(Axis::pp));
  for (int stage = 0; stage < mesh.size(Axis::pp); ++stage) {
    DryBackend backend;
    Context context(config, Place(mesh, mesh.first_rank_of_stage(stage)), backend, {}, 0);
    make_chunks(context, config, {});
    for (const Parameter& parameter : context.parameters.all()) stages[stage].push_back(parameter.spec);
  }
  return stages;
}

}  // namespace vit
