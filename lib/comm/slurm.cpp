#include "lib/comm/slurm.hpp"

#include <fmt/format.h>

#include <cstdlib>

#include "lib/io/error.hpp"

namespace vit {
namespace {

Index number_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text == nullptr ? 0 : std::strtol(text, nullptr, 10);
}

// The variable that says how many ranks there should be, if any does.
const char* counting_variable() {
  constexpr const char* kStep = "SLURM_STEP_NUM_TASKS";
  // mpirun may use any part of an allocation, and reaches other nodes through a step with one daemon on each.
  if (number_in("OMPI_COMM_WORLD_SIZE") > 0)
    return number_in(kStep) > std::max<Index>(1, number_in("SLURM_STEP_NUM_NODES")) ? kStep : nullptr;
  if (number_in(kStep) > 0) return kStep;
  return number_in("SLURM_NTASKS") > 0 ? "SLURM_NTASKS" : nullptr;
}

}  // namespace

void require_slurm_agrees(const World& world) {
  const char* variable = counting_variable();
  if (variable == nullptr || number_in(variable) == world.size()) return;
  throw InputError(fmt::format(
      "SLURM counts {0} tasks, but MPI counts {1}. Launch with srun --mpi=pmix, if srun --mpi=list offers it, or with "
      "one mpirun from the batch script. If {1} is what you want, unset {2}",
      number_in(variable), world.size(), variable));
}

bool is_stray_task(const World& world) {
  return world.size() == 1 && number_in("OMPI_COMM_WORLD_SIZE") == 0 && number_in("SLURM_STEP_NUM_TASKS") > 1 &&
         number_in("SLURM_PROCID") > 0;
}

}  // namespace vit
