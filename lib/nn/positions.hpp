#pragma once

#include "lib/nn/layer.hpp"
#include "lib/nn/stream.hpp"
#include "lib/parallel/context.hpp"

namespace vit {

// A learned vector for each position, which is added to the stream.
class Positions {
 public:
  // `table` is [positions, features], and this rank's shard has the rows of its tokens, and maybe others.
  Positions(Context& context, StreamShape stream, const Parameter& table)
      : context_(context), stream_(context.place, stream), table_(table) {}

  // With `inputs.positions`, each token's vector is looked up. Otherwise its place in the sample decides.
  void add_to(const Pass& pass, const Tensor& stream) const {
    if (const Tensor positions = pass.inputs.positions_of(stream_.rows(pass.samples)); positions.given()) {
      const Arena::Scope scope(context_.scratch());
      const Tensor vectors = context_.scratch().take(stream.rows, stream.cols, DType::f32);
      context_.run(Lookup{table_.value, positions, 0, vectors});
      return context_.run(DropoutAdd{.from = vectors, .to = stream, .plus = stream});
    }
    const Tensor rows = by_sample(stream, stream_.rows(pass.samples));
    context_.run(DropoutAdd{.from = own_part(table_.value).repeated(rows.rows), .to = rows, .plus = rows});
  }

  void backward(const Pass& pass, const Tensor& d_stream) const {
    if (!table_.grad.given()) return;
    const Rows rows = stream_.rows(pass.samples);
    if (pass.inputs.positions.given())
      return context_.run(LookupBackward{d_stream, pass.inputs.positions_of(rows), 0, table_.grad});
    context_.run(ColumnSum{by_sample(d_stream, rows), own_part(table_.grad)});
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
