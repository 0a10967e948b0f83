#pragma once

#include <array>
#include <deque>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "kernels/arena.hpp"
#include "lib/comm/groups.hpp"
#include "lib/config/parallel_config.hpp"
#include "lib/parallel/gradient_reduction.hpp"
#include "lib/parallel/parameter_spec.hpp"

namespace vit {

// A matrix may be stored in smaller shards than it is multiplied in: split by tensor axes, and inside that by ZeRO.
enum class Level : std::uint8_t { tensor, zero };

// The rows of a matrix that one level's group holds between its members.
struct RowSplit {
  Group* group = nullptr;
  Index rows = 0;
  Index unit = 1;  // of a member's share
};

// The shard of a parameter that one rank updates.
//
// ZeRO splits a matrix's rows over `sharding`, and a matmul needs the rows of that whole group. The stage says how
// much of them a rank keeps between uses: operand and accumulator in stage 1, the operand in stage 2, none in stage 3.
struct Parameter {
  ParameterSpec spec;
  Range rows;
  Range cols;
  Tensor value;        // f32, unless it is a frozen matrix
  Tensor grad;         // f32, and left out if the parameter is frozen
  Range group_rows;    // of the whole `sharding` group
  Tensor operand;      // the value in the compute type, for `group_rows` or for `rows`
  Tensor accumulator;  // of the gradient over a step's microbatches, likewise
  std::size_t bucket;  // which holds `value`
  std::array<RowSplit, 2> splits;
  int uses = 1;  // how many of this rank's layers add to its gradient for each microbatch

  const RowSplit& split(Level level) const { return splits.at(static_cast<std::size_t>(level)); }
  bool is_sharded() const { return split(Level::zero).group->size() > 1; }                            // by ZeRO
  Index room(Index some_rows) const { return round_up(some_rows, spec.row_multiple) * cols.size(); }  // in elements
};

// A parameter's shard in f32, as this rank's `value` is laid out.
using ReadShard = std::function<std::vector<float>(const Parameter&)>;

// One kind of state that training keeps for the parameters that train, such as the weights or Adam's mean.
struct Slot {
  std::string name;
  std::vector<Tensor> shards;  // for each of `Parameters::all()`, dense, in f32 and shaped as its value, or left out
};

// Parameters that are treated alike, side by side in memory, so that one collective or kernel serves them all.
struct Bucket {
  Tensor value;
  Tensor grad;
  Tensor rounded;  // the operands, when the compute type is not f32
  Group* summed;
  bool matrices;
  bool decays;
  Training training;
  bool first_replica;  // whether this copy is the one that counts towards the gradient norm
  Index uses = 1;      // of all its members, for each microbatch
  Index awaited = 0;   // the uses in this step whose gradient is still to come
  GradientReduction reduction;
};

// Operands that are copies of parameters in another arrangement, with gradients of their own.
class DerivedWeights : public Interface {
 public:
  virtual void refresh() = 0;
  virtual void pass_on_gradients() = 0;  // after a step's last microbatch
};

class Parameters {
 public:
  Parameters(const ParallelConfig& parallel, DType compute, const Place& place, Backend& backend, Groups& groups);

  // Layers declare their parameters, whose tensors exist once `allocate` has laid them all out.
  void begin_layer(std::optional<Index> block, TrainingRule rule) {
    block_ = block;
    rule_ = std::move(rule);
  }
  const Parameter& add(ParameterSpec spec);
  void add_derived(std::shared_ptr<DerivedWeights> derived) { derived_.push_back(std::move(derived)); }
  void allocate();

  const std::deque<Parameter>& all() const { return parameters_; }
  const std::vector<Bucket>& buckets() const { return buckets_; }
  Index value_bytes() const { return values_.bytes(); }
  Index grad_bytes() const { return grads_.bytes(); }
  bool keeps_operands() const { return zero_stage_ < 3; }
  bool keeps_accumulators() const { return zero_stage_ < 2; }
  DType compute() const { return compute_; }

  // The elements of the largest matrix that this level has to gather, or nothing if there is none. Only those that
  // train have a gradient to scatter.
  enum class Which : std::uint8_t { all, trained };
  std::optional<Index> largest_split_matrix(Level level, Which which) const;

  // For up to this many elements. If gradients travel in 16 bits, it takes a buffer for them from `storage`.
  GradientReduction gradient_reduction(Storage& storage, Index size) const;

  std::vector<float> download(const Tensor& tensor) const;  // dense
  void set(const Parameter& parameter, std::span<const float> values);

  // All ranks call this once values have changed, so that matmuls see them.
  void refresh_compute_weights(Which changed = Which::all);

  // A step's gradients are reduced over ranks. A bucket of matrices starts its all-reduce as soon as each of them has
  // had its last microbatch, while backward goes on, and `reduce_gradients` then completes every `grad`.
  void expect_gradients(int microbatches);
  void note_gradient(const Parameter& matrix);
  void reduce_gradients();
  bool is_first_gradient(const Parameter& parameter) { return begun_.insert(&parameter).second; }  // of this step

 private:
  void add_bucket(std::span<Parameter* const> members);
  void add_sharded(Parameter& parameter);
  void add_tied_gradients();
  void through_f32(const Tensor& tensor, const std::function<void(const Tensor&, const Tensor&, Index)>& move) const;
  Bucket& new_bucket(const ParameterSpec& spec);
  static Tensor own_rows(const Parameter& parameter, const Tensor& tensor);

  Place place_;
  Backend& backend_;
  Groups& groups_;
  DType compute_;
  DType wire_;                  // in which gradients travel
  Index zero_stage_;            // 0 without a `sharding` axis
  std::optional<Index> block_;  // these two are of the layer that is declaring its parameters
  TrainingRule rule_;
  Parameter* tied_ = nullptr;
  Tensor tied_buffer_;  // receives a piece of the other stage's gradient
  Storage values_;
  Storage grads_;
  std::deque<Parameter> parameters_;
  std::vector<const Parameter*> sharded_;
  std::vector<Bucket> buckets_;
  std::vector<std::shared_ptr<DerivedWeights>> derived_;
  std::set<const Parameter*> begun_;
};

}  // namespace vit
