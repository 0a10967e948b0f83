// What the block estimate knows of a model, which is the same for every layout. Its unit is one transformer block.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "lib/config/config.hpp"
#include "lib/engine/job.hpp"
#include "lib/nn/layer.hpp"

namespace vit {

// How much a pipeline's slowest chunk and its fullest stage hold.
struct PipelineLoad {
  double chunk_blocks = 0;  // the most blocks in a chunk
  double chunk_cost = 0;    // the most FLOPs in a chunk, with those of the head
  double stage_size = 0;    // the most parameters in a stage, with those of the embedding and the head
};

class ModelOutline {
 public:
  explicit ModelOutline(const Config& config);

  StreamShape stream() const { return stream_; }
  const LayerSpec& typical_block() const;

  // The size of the model's largest matrix over that of a block's largest. Communication buffers grow with it.
  double largest_matrix() const { return largest_matrix_; }

  const PipelineLoad& load(int stages, int chunks_per_stage);

 private:
  Job alone_;
  StreamShape stream_;
  std::vector<LayerSpec> layers_;
  double embedding_size_ = 0;
  double head_size_ = 0;
  double tied_size_ = 0;  // of what both ends use, which a pipeline holds twice
  double largest_matrix_ = 1;
  std::map<std::pair<int, int>, PipelineLoad> loads_;
};

}  // namespace vit
