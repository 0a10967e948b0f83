#pragma once

#include <map>

#include "kernels/cuda/matmuls.hpp"
#include "kernels/cuda/queue.hpp"

namespace vit::cuda {

// Chooses how each matmul runs: as cuBLASLt first offers, until the GPU has timed the alternatives on a step's shapes.
class Autotuner {
 public:
  Autotuner(Queue& queue, Launcher& launcher, Matmuls& matmuls, int major)  // of the compute capability
      : queue_(queue), launcher_(launcher), matmuls_(matmuls), major_(major) {}

  void run(const MatMul& op);

  // As Backend::autotune. `all_gather` is that of CudaOptions.
  void tune(const std::function<void()>& step, const CudaOptions::AllGather& all_gather);

 private:
  using Key = std::size_t;  // a hash of all that a choice depends on

  struct Use {
    MatMul op;
    Index multiply_adds = 0;  // of all that the step has with this key
  };

  MatmulChoice first_choice(const MatMul& op) const;
  MatmulChoice fastest(const MatMul& op, const std::function<bool()>& is_late);

  Queue& queue_;
  Launcher& launcher_;
  Matmuls& matmuls_;
  int major_;
  std::map<Key, MatmulChoice> choices_;
  std::optional<std::map<Key, Use>> uses_;  // during the step that `tune` runs
};

}  // namespace vit::cuda
