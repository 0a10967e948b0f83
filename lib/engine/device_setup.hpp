#pragma once

#include <memory>
#include <string>

#include "kernels/backend.hpp"
#include "kernels/cuda/backend.hpp"
#include "lib/comm/world.hpp"
#include "lib/engine/worker.hpp"

namespace vit {

// What a rank computes on, and what carries its tensors.
struct DeviceSetup {
  std::unique_ptr<Backend> backend;
  Connect connect;
  std::string description;
  bool on_cpu = true;
  std::shared_ptr<void> watch;  // the hang check that the backend calls while it waits
  CudaBackend* gpu = nullptr;   // the backend, unless it is the CPU
};

// All ranks call this. It is true if the job is going to run on GPUs that all have instructions for bf16.
bool has_bf16_gpus(const Config& config, const World& world);

// All ranks call this. While any GPU's memory is short, it halves the job's `logit_rows` and updates the footprint.
void fit_logits_to_gpus(Job& job, Footprint& footprint, const World& world, Index other_bytes);

// All ranks call this, and all get the same kind of device. `over_mpi` carries tensors that are in host memory.
// All throw InputError if the config's device cannot be had, or if a GPU cannot hold `footprint` and `other_bytes`.
DeviceSetup set_up_device(const Job& job, const World& world, const Connect& over_mpi, int threads,
                          const Footprint& footprint, Index other_bytes);

}  // namespace vit
