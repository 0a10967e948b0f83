#include "lib/models/vision/patch_embedding.hpp"
#include "lib/models/vision/shape.hpp"

namespace vit {
namespace {

std::array<float, 3> channels(const std::vector<double>& values) {
  return {static_cast<float>(values[0]), static_cast<float>(values[1]), static_cast<float>(values[2])};
}

std::vector<StemLayer> make_stem(Context& context, StemInit init, const std::vector<ConvPlan>& plans) {
  std::vector<StemLayer> stem;
  for (std::size_t i = 0; i + 1 < plans.size(); ++i) stem.emplace_back(context, i, init, plans[i], plans[i + 1]);
  return stem;
}

}  // namespace

PatchEmbedding::PatchEmbedding(Context& context, const Config& config)
    : context_(context),
      config_(config),
      plans_(plan_convolutions(config, context.place)),
      stem_(make_stem(context, config.model.stem_init, plans_)),
      projection_(make_convolution(context, config.model.type + ".embeddings.patch_embeddings.projection",
                                   plans_.back(), config.model.initializer_range)),
      onward_(context, projection_.plan().y, residual_layout(context.place), config.model.hidden_size),
      back_(context, residual_layout(context.place), projection_.plan().y, config.model.hidden_size) {}

Tensor PatchEmbedding::forward(const Pass& pass, Saved& saved) const {
  saved.image = read_images(pass);
  saved.stem.resize(stem_.size());
  for (std::size_t i = 0; i < stem_.size(); ++i) saved.stem[i] = stem_[i].forward(pass, saved.input_of(i));
  const Rows rows{pass.samples, plans_.back().y_tokens};
  const Range tokens = tokens_of(config_.model);
  const Tensor y = projection_.forward(rows, saved.input_of(stem_.size()), context_.scratch(), DType::f32);
  return onward_.run({pass.samples, tokens}, with_tokens(y, rows.tokens.size(), tokens.size()), DType::f32);
}

void PatchEmbedding::backward(const Pass& pass, const Saved& saved, const Tensor& dy) const {
  const Rows rows{pass.samples, plans_.back().y_tokens};
  const Range tokens = tokens_of(config_.model);
  Tensor d = with_tokens(back_.run({pass.samples, tokens}, dy, context_.compute), tokens.size(), rows.tokens.size());
  if (stem_.empty()) return projection_.backward_parameters(rows, saved.image, d, pass.stash);
  d = projection_.backward(rows, saved.stem.back().y, d, DType::f32, pass.stash);
  for (std::size_t i = stem_.size(); i-- > 0;) d = stem_[i].backward(pass, saved.input_of(i), saved.stem[i], d);
}

Tensor PatchEmbedding::read_images(const Pass& pass) const {
  const ConvPlan& first = plans_.front();
  const Rows own = first.matmul.x.shard(context_.place, {pass.samples, first.x_tokens});
  const Range features = first.matmul.x_features;
  const Tensor image = pass.tape.take(own.size(), features.size(), context_.compute);
  context_.run(ExtractPatches{.images = pass.inputs.bytes,
                              .crops = pass.inputs.rows_of(pass.inputs.records, own.samples).row<Crop>(0),
                              .image_size = config_.model.image_size,
                              .patch_size = stem_.empty() ? config_.model.patch_size : 1,
                              .mean = channels(config_.data.mean),
                              .std = channels(config_.data.std),
                              .numbers = stem_.empty() ? Range{own.tokens.begin - 1, own.tokens.end - 1} : own.tokens,
                              .first_feature = features.begin,
                              .patches = image});
  return image;
}

// Adds or drops the blank token, which a convolution does not have.
Tensor PatchEmbedding::with_tokens(const Tensor& x, Index from, Index to) const {
  if (from == to) return x;
  const Index samples = x.rows / from;
  const Tensor y = context_.scratch().take(samples * to, x.cols, x.dtype);
  const auto patches = [&](const Tensor& tensor, Index tokens) {
    return tensor.reshaped(samples, tokens * x.cols)
        .col_range(Range{tokens - std::min(from, to), tokens}.scaled(x.cols));
  };
  context_.run(Copy{.from = patches(x, from), .to = patches(y, to)});
  if (to > from) context_.run(Zero{y.every(to)});
  return y;
}

}  // namespace vit
