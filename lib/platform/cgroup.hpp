// The limits that SLURM and containers set through control groups, in cgroup v1 or v2. Each function returns the lowest
// on a process's own group and those above it.
#pragma once

#include <optional>
#include <string>

#include "kernels/range.hpp"

namespace vit {

inline constexpr const char* kOwnCgroups = "/proc/self/cgroup";
inline constexpr const char* kCgroupMount = "/sys/fs/cgroup";

struct CgroupLimit {
  Index bytes;
  Index group;  // equal for the processes that share the limit
};

struct CpuQuota {
  Index millicpus;
  Index group;
};

std::optional<CgroupLimit> cgroup_limit(const std::string& membership = kOwnCgroups,
                                        const std::string& mount = kCgroupMount);
std::optional<CpuQuota> cpu_quota(const std::string& membership = kOwnCgroups, const std::string& mount = kCgroupMount);

}  // namespace vit
