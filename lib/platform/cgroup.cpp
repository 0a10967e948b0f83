#include "lib/platform/cgroup.hpp"

#include <fmt/format.h>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <vector>

namespace vit {
namespace {

struct Cgroup {
  std::string folder;  // with a slash at its end
  bool is_v2;
  Index identity;
};

// The process's group under this controller, and then those above it.
std::vector<Cgroup> cgroups_of(const char* controller, const std::string& membership, const std::string& mount) {
  std::vector<Cgroup> groups;
  std::ifstream lines(membership);
  for (std::string id, controllers, path;
       std::getline(lines, id, ':') && std::getline(lines, controllers, ':') && std::getline(lines, path);) {
    const bool is_v2 = controllers.empty();
    if (!is_v2 && fmt::format(",{},", controllers).find(fmt::format(",{},", controller)) == std::string::npos) continue;
    // In a container the mount is the container's own group, so the folders below it may not exist.
    for (std::filesystem::path group = path;; group = group.parent_path()) {
      const std::string folder = fmt::format("{}/{}{}/", mount, controllers, group.string());
      struct stat status {};
      if (stat(folder.c_str(), &status) == 0) groups.push_back({folder, is_v2, static_cast<Index>(status.st_ino)});
      if (!group.has_relative_path()) break;
    }
  }
  return groups;
}

}  // namespace

std::optional<CgroupLimit> cgroup_limit(const std::string& membership, const std::string& mount) {
  std::optional<CgroupLimit> lowest;
  for (const auto& [folder, is_v2, identity] : cgroups_of("memory", membership, mount)) {
    Index bytes = 0;
    if (std::ifstream(folder + (is_v2 ? "memory.max" : "memory.limit_in_bytes")) >> bytes &&
        (!lowest || bytes <= lowest->bytes))
      lowest = {bytes, identity};
  }
  return lowest;
}

std::optional<CpuQuota> cpu_quota(const std::string& membership, const std::string& mount) {
  std::optional<CpuQuota> lowest;
  for (const auto& [folder, is_v2, identity] : cgroups_of("cpu", membership, mount)) {
    Index quota = 0;  // "max" or -1 without one
    Index period = 0;
    if (is_v2) {
      std::ifstream(folder + "cpu.max") >> quota >> period;
    } else {
      std::ifstream(folder + "cpu.cfs_quota_us") >> quota;
      std::ifstream(folder + "cpu.cfs_period_us") >> period;
    }
    if (quota <= 0 || period <= 0) continue;
    const Index millicpus = 1000 * quota / period;
    if (!lowest || millicpus <= lowest->millicpus) lowest = {millicpus, identity};
  }
  return lowest;
}

}  // namespace vit
