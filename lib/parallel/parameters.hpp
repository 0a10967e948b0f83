#pragma once

#include <array>
#include <deque>
#include <span>
#include <string>
#include <vector>

#include "kernels/arena.hpp"
#include "lib/comm/groups.hpp"
#include "lib/config/config.hpp"
#include "lib/parallel/gradient_sum.hpp"

namespace vit {

// A parameter as every rank knows it. Matrices are [K, N], and vectors are one row.
struct ParameterSpec {
  enum class Kind : std::uint8_t { matrix, embedding, gain, bias };

  std::string name;
  Kind kind;
  Split rows;
  Split cols;
  Axes summed;    // the axes that split the rows it sees and leave it whole, besides the data axes
  Axes gathered;  // the last of `rows.axes`, if they split a matrix only to store it

  Axes split() const { return rows.all_axes() + cols.all_axes(); }

  // The axes of its pipeline stage along which ranks hold equal copies.
  Axes replicated() const { return stage_axes() - split(); }
};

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
// ZeRO splits a matrix's rows over `sharding`, and a product needs the rows of that whole group. The stage says how
// much of them a rank keeps between uses: operand and accumulator in stage 1, the operand in stage 2, none in stage 3.
struct Parameter {
  ParameterSpec spec;
  Range rows;
  Range cols;
  Tensor value;        // f32
  Tensor grad;         // f32
  Range group_rows;    // of the whole `sharding` group
  Tensor operand;      // the value in the compute type, for `group_rows` or for `rows`
  Tensor accumulator;  // of the gradient over a step's microbatches, likewise
  std::size_t bucket;  // which holds `value`
  std::array<RowSplit, 2> splits;

  const RowSplit& split(Level level) const { return splits.at(static_cast<std::size_t>(level)); }
};

// One kind of state that training keeps for every parameter, such as the weights or Adam's mean.
struct Slot {
  std::string name;
  std::vector<Tensor> shards;  // for each of `Parameters::all()`, dense, in f32 and shaped as its value
};

// Parameters that are treated alike, side by side in memory, so that one collective or kernel serves them all.
struct Bucket {
  Tensor value;
  Tensor grad;
  Tensor rounded;  // the operands, when the compute type is not f32
  Group* summed;
  bool matrices;
  bool first_replica;  // whether this copy is the one that counts towards the gradient norm
  Index members = 1;
  Index awaited = 0;  // gradients of its members in this step
  GradientSum sum;
};

class Parameters {
 public:
  Parameters(const Config& config, const Place& place, Backend& backend, Groups& groups);

  // Layers declare their parameters, whose tensors exist once `allocate` has laid them all out.
  const Parameter& add(const ParameterSpec& spec);
  void allocate();

  const std::deque<Parameter>& all() const { return parameters_; }
  const std::vector<Bucket>& buckets() const { return buckets_; }
  Index value_bytes() const { return values_.bytes(); }
  Index grad_bytes() const { return grads_.bytes(); }
  bool keeps_operands() const { return zero_stage_ < 3; }
  bool keeps_accumulators() const { return zero_stage_ < 2; }
  DType compute() const { return compute_; }
  bool splits_rows(Level level) const;      // of any matrix
  Index largest_matrix(Level level) const;  // in elements, once that level has gathered it

  // For up to this many elements. If gradients travel in 16 bits, it takes a buffer for them from `storage`.
  GradientSum gradient_sum(Storage& storage, Index size) const;

  std::vector<float> download(const Tensor& tensor) const;
  void set(const Parameter& parameter, std::span<const float> values);

  // All ranks call this once values have changed, so that products see them.
  void publish();

  // A step's gradients are summed over ranks. A bucket of matrices sets off as soon as each of them has had its last
  // microbatch, while backward goes on, and `sum_gradients` then completes every `grad`.
  void expect_gradients(int microbatches);
  void note_gradient(const Parameter& matrix);
  void sum_gradients();

 private:
  void add_bucket(std::span<Parameter* const> members);
  void add_sharded(Parameter& parameter);
  Bucket& new_bucket(const ParameterSpec& spec);
  static Tensor own_rows(const Parameter& parameter, const Tensor& tensor);

  Place place_;
  Backend& backend_;
  Groups& groups_;
  Group& sharding_;
  DType compute_;
  DType wire_;        // in which gradients travel
  Index zero_stage_;  // 0 without a `sharding` axis
  Storage values_;
  Storage grads_;
  std::deque<Parameter> parameters_;
  std::vector<const Parameter*> sharded_;
  std::vector<Bucket> buckets_;
};

}  // namespace vit
