#pragma once

#include "lib/parallel/matmul_plan.hpp"

namespace vit {

// One rank's shard of the residual stream, which is f32 [samples x tokens, features].
class StreamShard {
 public:
  StreamShard(const Place& place, StreamShape shape) : place_(place), layout_(residual_layout(place)), shape_(shape) {}

  const Layout& layout() const { return layout_; }
  Range all_tokens() const { return {0, shape_.tokens}; }
  Index all_features() const { return shape_.features; }

  Rows rows(Range samples) const { return layout_.shard(place_, {samples, all_tokens()}); }
  Range features() const { return place_.shard({0, shape_.features}, layout_.features); }

  // The rows of a microbatch's stream that hold one of its slices.
  Tensor slice(const Tensor& stream, Range microbatch, Range samples) const {
    const Index first = rows({microbatch.begin, samples.begin}).size();
    return stream.row_range({first, first + rows(samples).size()});
  }

  GlobalOffset offset(const Rows& rows) const {
    const Rows own = layout_.shard(place_, rows);
    return {own.samples.begin, own.tokens, shape_.tokens, features().begin, shape_.features};
  }

 private:
  Place place_;
  Layout layout_;
  StreamShape shape_;
};

}  // namespace vit
