#pragma once

#include "lib/config/config.hpp"
#include "lib/parallel/product_plan.hpp"

namespace vit {

inline constexpr Range kClassToken{0, 1};

// One rank's shard of the residual stream, which is f32 [samples x tokens, features].
class StreamShard {
 public:
  StreamShard(const Place& place, const ModelConfig& model)
      : place_(place), layout_(residual_layout(place)), tokens_{0, model.tokens()}, all_features_(model.hidden_size) {}

  const Layout& layout() const { return layout_; }
  Rows rows(Range samples) const { return layout_.shard(place_, {samples, tokens_}); }

  // The rows of a microbatch's stream that hold one of its slices.
  Tensor slice(const Tensor& stream, Range microbatch, Range samples) const {
    const Index first = rows({microbatch.begin, samples.begin}).size();
    return stream.row_range({first, first + rows(samples).size()});
  }

  Range features() const { return place_.shard({0, all_features_}, layout_.features); }

  // The rows of the stream, or of its gradient, that hold `tokens`: all of them, or the class token.
  Tensor select(const Tensor& stream, Range tokens) const {
    return select_tokens(stream, place_.shard(tokens_, layout_.tokens), place_.shard(tokens, layout_.tokens));
  }

  Window window(const Rows& rows) const {
    const Rows own = layout_.shard(place_, rows);
    return {own.samples.begin, own.tokens, tokens_.size(), features().begin, all_features_};
  }

 private:
  Place place_;
  Layout layout_;
  Range tokens_;
  Index all_features_;
};

}  // namespace vit
