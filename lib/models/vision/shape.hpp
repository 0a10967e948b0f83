// An image model's tokens.
#pragma once

#include "lib/config/config.hpp"
#include "lib/nn/stream.hpp"

namespace vit {

// Each layer of the stem halves the image, and the patches are cut from what is left.
inline Index stem_image_size(const ModelConfig& model) {
  return ceil_div(model.image_size, Index{1} << model.stem_channels.size());
}
inline Index stem_patch_size(const ModelConfig& model) { return model.patch_size >> model.stem_channels.size(); }

// The patches along one side. It rounds down, as Hugging Face's ViT does.
inline Index grid_of(const ModelConfig& model) { return stem_image_size(model) / stem_patch_size(model); }

// The class token comes first, and then the patches, row by row.
inline constexpr Range kClassToken{0, 1};
inline Range tokens_of(const ModelConfig& model) { return {0, 1 + grid_of(model) * grid_of(model)}; }
inline StreamShape stream_of(const ModelConfig& model) { return {tokens_of(model).size(), model.hidden_size}; }

// The class token's rows of `x`, which is laid out as the stream. A rank whose tokens start later has none.
inline Tensor class_rows(const StreamShard& stream, const Tensor& x) {
  const Range tokens = stream.rows({}).tokens;
  return tokens.overlap(kClassToken).empty() ? x.row_range({0, 0}) : x.every(tokens.size());
}

}  // namespace vit
