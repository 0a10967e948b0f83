#include "lib/platform/launcher.hpp"

#include <fmt/format.h>

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <optional>

#include <optional>
#include "lib/base/error.hpp"

namespace vit {
namespace {

constexpr const char* kMpirunSize = "OMPI_COMM_WORLD_SIZE";
constexpr const char* kStepSize = "SLURM_STEP_NUM_TASKS";
constexpr const char* kPmiSize = "PMI_SIZE";  // from the launchers of MPICH, Intel MPI and MVAPICH

// The number in the first of these variables that is set.
std::optional<Index> number_in(std::initializer_list<const char*> variables) {
  for (const char* variable : variables) {
    if (const char* text = std::getenv(variable)) return std::strtol(text, nullptr, 10);
  }
  return std::nullopt;
}

Index count_in(const char* variable) { return number_in({variable}).value_or(0); }

// The variable in which SLURM says how many ranks there should be, if any does.
const char* slurm_variable() {
  // mpirun may use any part of an allocation, and reaches other nodes through a step with one daemon on each.
  if (is_under_mpirun())
    return count_in(kStepSize) > std::max<Index>(1, count_in("SLURM_STEP_NUM_NODES")) ? kStepSize : nullptr;
  if (count_in(kStepSize) > 0) return kStepSize;
  return count_in("SLURM_NTASKS") > 0 ? "SLURM_NTASKS" : nullptr;
}

constexpr const char* kMpirunSign = "OMPI_COMM_WORLD_RANK";

std::string read_proc(pid_t pid, const char* name) {
  std::ifstream file(fmt::format("/proc/{}/{}", pid, name));
  std::string text;
  std::getline(file, text, '\x01');  // a byte that these files do not hold
  return text;
}

}  // namespace

int mpirun_pid() {
  if (std::getenv(kMpirunSign) == nullptr) return 0;
  pid_t pid = getppid();
  while (pid > 1 && read_proc(pid, "environ").find(kMpirunSign) != std::string::npos) {
    const std::string status = read_proc(pid, "status");
    const std::size_t field = status.find("PPid:");
    pid = field == std::string::npos ? 0 : std::stoi(status.substr(field + 5));
  }
  return pid;
}

bool has_launcher() { return number_in({kMpirunSize, "PMIX_RANK", "PMI_RANK"}).has_value(); }
bool is_under_mpirun() { return count_in(kMpirunSize) > 0; }
Index launched_ranks() { return number_in({kMpirunSize, kPmiSize, kStepSize}).value_or(1); }
Index launched_rank() { return number_in({"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"}).value_or(0); }
bool is_requeued() { return count_in("SLURM_RESTART_COUNT") > 0; }

void require_launcher_agrees(int world_size) {
  if (const char* variable = slurm_variable(); variable != nullptr && count_in(variable) != world_size) {
    throw InputError(fmt::format(
        "SLURM counts {0} tasks, but MPI counts {1}. Launch with srun --mpi=pmix, if srun --mpi=list offers it, or "
        "with one mpirun from the batch script. If {1} is what you want, unset {2}",
        count_in(variable), world_size, variable));
  }
  const bool counts_daemons = is_under_mpirun() && count_in(kStepSize) > 0;
  if (count_in(kPmiSize) > 0 && count_in(kPmiSize) != world_size && !counts_daemons) {
    throw InputError(fmt::format(
        "the launcher counts {0} ranks, but MPI counts {1}, so it belongs to another MPI, such as MPICH or Intel MPI. "
        "Launch with the mpirun of the Open MPI that vit_train was built with. If {1} is what you want, unset {2}",
        count_in(kPmiSize), world_size, kPmiSize));
  }
}

bool is_stray_task(int world_size) {
  return world_size == 1 && !is_under_mpirun() && launched_ranks() > 1 &&
         number_in({"PMI_RANK", "SLURM_PROCID"}).value_or(0) > 0;
}

}  // namespace vit
