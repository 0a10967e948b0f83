// The layers that only the ViT has.
#pragma once

#include "lib/config/config.hpp"
#include "lib/nn/block.hpp"

namespace vit {

inline constexpr const char* kPositionsName = "vit.embeddings.position_embeddings";

// Images to tokens: a vector for each patch, the class token in front, and a learned vector for each position.
std::unique_ptr<Layer> make_vit_embedding(Context& context, const Config& config);

// The last block. Only the class token reaches the loss, so only it is a query here, and only it goes through the MLP.
// `spec.attention.qkv` gives K and V alone.
std::unique_ptr<Layer> make_class_token_block(Context& context, const BlockSpec& spec, const DenseSpec& query);

// The class token to the loss.
std::unique_ptr<Layer> make_vit_head(Context& context, const Config& config);

}  // namespace vit
