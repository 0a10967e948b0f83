#pragma once

#include <array>
#include <map>
#include <memory>
#include <vector>

#include "lib/parallel/parameters.hpp"

namespace vit {

// Gathers each matrix whose rows are stored split, while the one before it is in use.
// A walk through the model uses its matrices in the same order every time, so the first walk teaches the order.
//
// One gatherer serves one level. That of the tensor axes takes its share from another, which serves ZeRO stage 3.
class Gatherer {
 public:
  Gatherer(Backend& backend, const Parameters& parameters, Level level = Level::tensor);

  // Takes room for two of the largest matrix. With `keep` it takes room for all, and a walk gathers each only once.
  void allocate(Storage& storage, bool keep);

  bool active() const { return gathers_ || (inner_ && inner_->active()); }
  void begin_walk(bool training);

  // Valid until the next call.
  Tensor gather(const Parameter& matrix);

 private:
  struct Kept {
    Tensor buffer;
    bool gathered = false;  // in this walk
  };

  Tensor share_of(const Parameter& matrix) { return inner_ ? inner_->gather(matrix) : matrix.operand; }
  bool passes(const Parameter& matrix) const { return !gathers_ || (level_ == Level::zero && !matrix.is_sharded()); }
  Collective gathering(std::size_t use) const;
  void start(std::size_t use);

  Backend& backend_;
  const Parameters& parameters_;
  Level level_;
  std::unique_ptr<Gatherer> inner_;
  bool gathers_ = false;
  std::array<Tensor, 2> buffers_;
  std::map<const Parameter*, Kept> kept_;
  std::array<std::vector<const Parameter*>, 2> orders_;  // of evaluation and of training
  std::vector<const Parameter*>* order_ = orders_.data();
  std::size_t next_ = 0;
  Pending pending_;
};

}  // namespace vit
