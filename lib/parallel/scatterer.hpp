#pragma once

#include <array>
#include <memory>

#include "lib/parallel/parameters.hpp"

namespace vit {

// The gatherer's backward: reduce-scatters a microbatch's gradient of each matrix to the ranks that store its rows.
// It has two buffers, and waits for a sum only when that buffer is needed again.
//
// One scatterer serves one level. That of the tensor axes passes its share on to another, which serves ZeRO from
// stage 2.
class Scatterer {
 public:
  struct Target {
    Tensor gradient;  // f32
    bool accumulate;  // whether it holds a sum to add to, or else nothing of use
  };

  Scatterer(Backend& backend, Parameters& parameters, Level level = Level::tensor);

  void allocate(Storage& storage);
  bool active() const { return scatters_ || (inner_ && inner_->active()); }

  // A matrix's gradient is written between these two calls.
  Target open(const Parameter& matrix);
  void close(const Parameter& matrix);

  // Waits until all gradients have reached their parameters' accumulators.
  void finish();

 private:
  struct Slot {
    Tensor buffer;
    GradientReduction sum;
    const Parameter* matrix = nullptr;  // whose sum is under way
  };

  Tensor gradient_in(const Slot& slot, const Parameter& matrix) const {
    return slot.buffer.reshaped(matrix.split(level_).rows, matrix.cols.size());
  }
  Target open_share(const Parameter& matrix) {
    return inner_ ? inner_->open(matrix) : Target{matrix.accumulator, true};
  }
  void close_share(const Parameter& matrix) { inner_ ? inner_->close(matrix) : parameters_.note_gradient(matrix); }
  bool passes(const Parameter& matrix) const { return !scatters_ || (level_ == Level::zero && !matrix.is_sharded()); }
  void land(Slot& slot);

  Backend& backend_;
  Parameters& parameters_;
  Level level_;
  std::unique_ptr<Scatterer> inner_;
  bool scatters_ = false;
  std::array<Slot, 2> slots_;
  std::size_t next_ = 0;  // of the slots
};

}  // namespace vit
