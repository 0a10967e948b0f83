// LoRA's parameters. An adapter adds scale x A B to one of the matrices that Hugging Face stores, so a fused weight has
// several. A is split as the weight's rows are when it is multiplied, and B as its columns are.
#pragma once

#include <span>

#include "lib/parallel/parameter_spec.hpp"

namespace vit {

struct AdapterSpec {
  std::string module;  // such as "model.layers.0.self_attn.q_proj"
  ParameterSpec a;     // [inputs, rank]
  ParameterSpec b;     // [rank, the module's outputs]
  Index cycle;         // the weight's columns cycle through its modules,
  Range columns;       // and these of each cycle are this module's
};

// Those that a matrix can have.
std::vector<AdapterSpec> adapters_of(const ParameterSpec& weight, Index rank);

// Which modules get an adapter, and what kind.
struct AdapterRule {
  Index rank;
  float scale;
  float dropout;
  std::uint64_t seed;
  std::function<bool(const std::string& module)> targets;
};

using ReadRectangle = std::function<std::vector<float>(const ParameterSpec&, Range rows, Range cols)>;

// Adds the adapter's product to a shard of its weight.
void merge_adapter(const AdapterSpec& adapter, float scale, const ReadRectangle& read, Range rows, Range cols,
                   std::span<float> shard);

}  // namespace vit
