#pragma once

#include "lib/parallel/linear.hpp"

namespace vit {

// The samples of one data-parallel replica, in the backend's memory.
struct Inputs {
  Range positions;  // in the global batch
  Tensor samples;   // one Sample a row
  Tensor images;
  Tensor logits;  // f32 [samples, this rank's classes], where evaluation leaves the rows that this rank computes

  const Sample* from(Index position) const { return samples.row<Sample>(position - positions.begin); }
};

// One slice's way through the model, forward and then backward.
struct Pass {
  const Inputs& inputs;
  Range samples;  // positions in the global batch
  bool training;
  Arena& tape;             // holds what forward saves for backward
  Stash* stash = nullptr;  // in backward: takes the weight gradients, if they are put off
};

}  // namespace vit
