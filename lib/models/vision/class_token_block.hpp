#pragma once

#include "lib/nn/block.hpp"

namespace vit {

// The last block. Only the class token reaches the loss, so only it is a query here, and only it goes through the MLP.
// `spec.attention.qkv` gives K and V alone.
std::unique_ptr<Layer> make_class_token_block(Context& context, const BlockSpec& spec, const DenseSpec& query);

}  // namespace vit
