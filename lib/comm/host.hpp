// What a rank can find out about its host and its launcher.
#pragma once

#include <vector>

#include "lib/comm/memory.hpp"
#include "lib/comm/world.hpp"
#include "lib/mesh/topology.hpp"

namespace vit {

using CpuMask = std::vector<Index>;  // 1 for each CPU that a process may run on, and otherwise 0

// Each CPU is divided among the ranks that may run on it, and all get the smallest share, or 1. Ranks wait for the
// slowest anyway, and with equal counts a rank's place on the host cannot change how its products round.
int fair_threads(const std::vector<CpuMask>& host);

struct Cores {
  int threads = 1;  // for this rank; OMP_NUM_THREADS overrides it, and OMP_THREAD_LIMIT bounds it
  int ranks = 1;    // on this host
  int usable = 1;   // CPUs that some rank of this host may run on
  int offered = 1;  // CPUs that mpirun had to give, or the quota if that is less
};

// OpenMP binds each process's threads from its first CPU on, so ranks that share CPUs would all take the same ones.
// It reads its settings before main, so such a rank executes itself again without them. Call this before MPI starts.
void drop_openmp_binding();

Cores survey_cores(const World& world);
Hosts survey_hosts(const World& world);

// mpirun gives each rank a terminal of its own even when it writes to a file, so this asks about mpirun's.
bool output_is_terminal();

Index peak_resident_bytes();

}  // namespace vit
