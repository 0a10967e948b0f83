#pragma once

#include "lib/nn/stream.hpp"
#include "lib/parallel/context.hpp"

namespace vit {

// A learned vector for each position, which is added to the stream.
class Positions {
 public:
  // `table` is [positions, features], and this rank's shard has the rows of its tokens, and maybe others.
  Positions(Context& context, StreamShape stream, const Parameter& table)
      : context_(context), stream_(context.place, stream), table_(table) {}

  void add_to(Range samples, const Tensor& stream) const {
    const Tensor rows = by_sample(stream, stream_.rows(samples));
    context_.run(DropoutAdd{.from = own_part(table_.value).repeated(rows.rows), .to = rows, .plus = rows});
  }

  void backward(Range samples, const Tensor& d_stream) const {
    if (table_.grad.given()) context_.run(ColumnSum{by_sample(d_stream, stream_.rows(samples)), own_part(table_.grad)});
  }

 private:
  // The vectors of this rank's tokens, as one row.
  Tensor own_part(const Tensor& shard) const {
    const Tensor rows = shard.row_range(stream_.rows({}).tokens.relative_to(table_.rows));
    return rows.reshaped(1, rows.size());
  }

  Context& context_;
  StreamShard stream_;
  const Parameter& table_;
};

}  // namespace vit
