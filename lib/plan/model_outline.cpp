#include "lib/plan/model_outline.hpp"

#include <algorithm>

#include "lib/models/registry.hpp"
#include "lib/nn/chunk.hpp"

namespace vit {
namespace {

// A parameter outside the blocks counts if it has this share of a block's parameters, as a table of tokens does.
// Smaller ones are left out, because they are not sharded as a block's matrices are.
constexpr double kLeastCountedSize = 0.5;

double elements(const ParameterSpec& spec) {
  return static_cast<double>(spec.rows.size()) * static_cast<double>(spec.cols.size());
}

// One block stands for all, so none of them is frozen on its own.
Job job_of_one_rank(Config config) {
  config.parallel = {};
  config.model.freeze_layers.reset();
  return make_job(config, 1);
}

}  // namespace

ModelOutline::ModelOutline(const Config& config)
    : alone_(job_of_one_rank(config)), stream_(model_of(config).stream(config)), layers_(alone_.layers()) {
  const std::vector<ParameterSpec> parameters = alone_.parameters().front();
  double block_size = 0;
  double block_matrix = 0;
  for (const ParameterSpec& spec : parameters) {
    if (spec.block != typical_block().block) continue;
    block_size += elements(spec);
    block_matrix = std::max(block_matrix, elements(spec));
  }
  bool after_blocks = false;
  for (const ParameterSpec& spec : parameters) {
    after_blocks = after_blocks || spec.block.has_value();
    const double size = elements(spec) / block_size;
    if (spec.block || size < kLeastCountedSize) continue;
    (after_blocks ? head_size_ : embedding_size_) += size;
    if (spec.tied) tied_size_ += size;
    if (spec.kind == ParameterSpec::Kind::matrix)
      largest_matrix_ = std::max(largest_matrix_, elements(spec) / block_matrix);
  }
}

// The first may have no experts, and the last may see only the class token.
const LayerSpec& ModelOutline::typical_block() const {
  return *std::ranges::find(layers_, (alone_.config.model.num_hidden_layers - 1) / 2, &LayerSpec::block);
}

const PipelineLoad& ModelOutline::load(int stages, int chunks_per_stage) {
  const auto [entry, is_new] = loads_.try_emplace({stages, chunks_per_stage});
  PipelineLoad& most = entry->second;
  if (!is_new) return most;

  std::vector<double> stage_sizes(stages);
  stage_sizes.front() += embedding_size_;
  stage_sizes.at(stages - 1) += head_size_ + (stages > 1 ? tied_size_ : 0);
  const std::vector<Range> chunks = cut_into_chunks(layers_, Index{stages} * chunks_per_stage);
  for (std::size_t chunk = 0; chunk < chunks.size(); ++chunk) {
    double blocks = 0;
    double cost = 0;
    for (Index layer = chunks[chunk].begin; layer < chunks[chunk].end; ++layer) {
      blocks += layers_[layer].block ? 1 : 0;
      cost += layers_[layer].cost;
    }
    most.chunk_blocks = std::max(most.chunk_blocks, blocks);
    most.chunk_cost = std::max(most.chunk_cost, cost);
    stage_sizes[chunk % stages] += blocks;
  }
  most.stage_size = std::ranges::max(stage_sizes);
  return most;
}

}  // namespace vit
