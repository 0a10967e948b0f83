#pragma once

#include <any>
#include <functional>
#include <memory>

#include "lib/parallel/linear.hpp"

namespace vit {

// One data-parallel replica's part of a batch, in the backend's memory.
struct Inputs {
  Range samples;      // their positions in the global batch
  Tensor targets;     // u8, with a row for each sample. It and the next hold those of Batch
  Tensor records;     // i32, likewise
  Tensor bytes;       // what else the first layer reads, in a form that the task and the model agree on
  Tensor logits;      // f32 [samples, this rank's classes], where evaluation leaves the rows that it computes
  Tensor embeddings;  // optional, f32 [samples, this rank's features]: likewise, for each sample's vector

  Tensor positions;    // optional, i32 [samples, all tokens]: of each token within its document, or kPadding
  Tensor predictions;  // optional, f32 [samples, this rank's tokens]: where evaluation leaves the best next tokens

  Tensor positions_of(const Rows& rows) const {
    return positions.given() ? rows_of(positions, rows.samples).col_range(rows.tokens) : Tensor{};
  }
  Tensor rows_of(const Tensor& all, Range some) const { return all.row_range(some.relative_to(samples)); }
  const Target* targets_of(Range some) const { return rows_of(targets, some).row<Target>(0); }
};

// One slice's way through the model, forward and then backward.
struct Pass {
  const Inputs& inputs;
  Range samples;  // positions in the global batch
  bool training;
  Arena& tape;             // holds what forward saves for backward
  Stash* stash = nullptr;  // in backward: takes the weight gradients, if they are put off
  DropoutAdd gradient;     // in backward: this layer's `gradient_operation`, if the later layer has run it
  DropoutAdd next;         // likewise the earlier layer's, which this one is to run
  bool earlier_layers_train = true;
  Index most_samples = samples.size();  // that any replica has in this slice
};

// A step on the residual stream. Forward changes the stream in place, and backward changes its gradient in place.
// The first layer of a model overwrites the stream, and the last one overwrites the gradient.
// A layer has no formula for its time or memory: the planner runs it on a simulated backend.
class Layer : public Interface {
 public:
  // `saved` holds the layer's own record of the tensors that it has put on the tape.
  virtual void forward(const Pass& pass, const Tensor& stream, std::any& saved) const = 0;
  virtual void backward(const Pass& pass, const std::any& saved, const Tensor& d_stream) const = 0;

  // Forward, as far as backward needs it.
  virtual void recompute(const Pass& pass, const Tensor& stream, std::any& saved) const {
    forward(pass, stream, saved);
  }

  // The copy of d_stream that backward starts from, rounded or with dropout, without its tensors. Of two neighbours
  // that have one, the later runs the earlier's as it writes d_stream, which saves a pass over memory.
  virtual std::optional<DropoutAdd> gradient_operation(const Pass& /*pass*/) const { return std::nullopt; }

  // Of these samples, the ones whose `Inputs::bytes` this rank reads.
  virtual Range inputs_of(Range /*samples*/) const { return {}; }
};

// A record is made in the first step, and used again in the others.
template <class Record>
Record& record_in(std::any& saved) {
  return saved.type() == typeid(Record) ? std::any_cast<Record&>(saved) : saved.emplace<Record>();
}

// An entry in a model's list of layers. A rank builds only the layers of its pipeline stage.
struct LayerSpec {
  std::function<std::unique_ptr<Layer>(Context&)> make;
  std::optional<Index> block;   // its number, if it is a transformer block
  double cost = block ? 1 : 0;  // its FLOPs over those of a block, for balancing pipeline stages
  TrainingRule training;        // the job sets these four
  std::optional<AdapterRule> adapters;
  bool is_frozen = false;       // and so are all before it
  bool follows_frozen = false;  // as all before it are
};

}  // namespace vit
