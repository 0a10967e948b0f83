// What the ranks find out together about the hosts that they run on. All ranks call each function.
#pragma once

#include "lib/comm/world.hpp"
#include "lib/mesh/topology.hpp"

namespace vit {

struct Cores {
  int threads = 1;  // for this rank; OMP_NUM_THREADS overrides it, and OMP_THREAD_LIMIT bounds it
  int ranks = 1;    // on this host
  int usable = 1;   // CPUs that some rank of this host may run on
  int offered = 1;  // CPUs that mpirun had to give, or the quota if that is less
};

Cores survey_cores(const World& world);
Hosts survey_hosts(const World& world);

// Throws InputError on all ranks if they need more than some host, control group or `ulimit` allows.
void check_host_memory(const World& world, Index bytes);

// The name of a stop signal that any rank has had, or null.
const char* agree_on_stop(const World& world);

}  // namespace vit
