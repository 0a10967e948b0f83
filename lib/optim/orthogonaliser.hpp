#pragma once

#include <vector>

#include "lib/parallel/context.hpp"

namespace vit {

// Muon's middle part. It replaces the `grad` of each of Muon's matrices by that matrix made nearly orthogonal, and
// scaled to the size of AdamW's updates.
//
// That needs whole matrices. They are dealt out over all ranks of a pipeline stage: first over the replicas, and then
// over the ranks that hold the shards of one replica. In each round, each of those ranks collects one matrix, works on
// it, and sends its shards back. An all-reduce with zeros then gives every replica the same bits.
class Orthogonaliser {
 public:
  explicit Orthogonaliser(Context& context);

  void run();

 private:
  struct Shard {
    Range rows;
    Range cols;
  };

  struct Round {
    Group* holders;                          // of a replica's shards
    std::vector<const Parameter*> matrices;  // member i works on the i-th
    std::vector<Shard> shards;               // of this rank's matrix, for each member, if there is one
  };

  void deal(std::vector<const Parameter*> matrices, const Axes& split, const Axes& replicated);
  Range held_rows(const ParameterSpec& spec) const;
  void take_buffers(Index elements, Index side);
  std::vector<Tensor> staged(const Round& round) const;
  void exchange(const Round& round, Message::Direction own_shards);
  void work_on(const Round& round);
  void orthogonalise_parts(const ParameterSpec& spec, const Tensor& whole);
  Tensor orthogonalise(Tensor x);
  Tensor operand(const Tensor& value, const Tensor& buffer);

  Context& context_;
  std::vector<Round> rounds_;
  std::vector<const Parameter*> others_;               // which other replicas work on
  std::vector<std::pair<Group*, Tensor>> replicated_;  // the buckets
  Tensor whole_;                                       // these three are as large as this rank's largest matrix
  Tensor x_;
  Tensor next_;  // which also holds the shards as they travel
  Tensor gram_;
  Tensor polynomial_;
  Tensor rounded_x_;  // in the compute type, if that is not f32
  Tensor rounded_gram_;
  Tensor norm_;  // a Totals
};

}  // namespace vit
