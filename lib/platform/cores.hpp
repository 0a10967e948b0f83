// The CPUs that processes may run on.
#pragma once

#include <vector>

#include "kernels/range.hpp"

namespace vit {

using CpuMask = std::vector<Index>;  // 1 for each CPU that a process may run on, and otherwise 0

CpuMask cpus_of(int pid);
CpuMask own_cpus();
int count_sharers(std::size_t cpu, const std::vector<CpuMask>& host);  // the ranks that may run on this CPU

// The threads for each of a host's ranks. Each CPU is divided among the ranks that may run on it, and all ranks get the
// smallest share, or 1. They wait for the slowest anyway, and equal thread counts make their matmuls round alike.
int fair_threads(const std::vector<CpuMask>& host);

// OpenMP binds each process's threads from its first CPU on, so ranks that share CPUs would all take the same ones.
// It reads its settings before main, so such a rank executes itself again without them. Call this before MPI starts.
void drop_openmp_binding();

}  // namespace vit
