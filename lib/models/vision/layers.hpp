// The layers before and after an image model's blocks. Their parameters' names start with `model.type`.
#pragma once

#include "lib/config/config.hpp"
#include "lib/nn/block.hpp"

namespace vit {

inline std::string positions_name(const Config& config) {
  return config.model.type + ".embeddings.position_embeddings";
}

// Images to tokens: a vector for each patch, the class token in front, and a learned vector for each position.
std::unique_ptr<Layer> make_image_embedding(Context& context, const Config& config);

// What the classifier sees of the normalised tokens.
enum class Pooling : std::uint8_t { class_token, class_token_and_mean };

// The tokens to the loss.
std::unique_ptr<Layer> make_image_head(Context& context, const Config& config, Pooling pooling);

}  // namespace vit
