// How much of a host's memory a job may have.
#pragma once

#include <optional>
#include <string>

#include "lib/comm/world.hpp"

namespace vit {

struct CgroupLimit {
  Index bytes;
  Index group;  // equal for the processes that share the limit
};

// The lowest limit on a process's control group and those above it, in cgroup v1 or v2. SLURM and containers set one.
std::optional<CgroupLimit> cgroup_limit(const std::string& membership = "/proc/self/cgroup",
                                        const std::string& mount = "/sys/fs/cgroup");

// Throws InputError on all ranks if they need more than some host, control group or `ulimit` allows.
void check_host_memory(const World& world, Index bytes);

}  // namespace vit
