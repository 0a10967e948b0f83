#include "lib/platform/memory.hpp"

#include <fmt/format.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <limits>

#include "lib/base/error.hpp"
#include "lib/base/units.hpp"

namespace vit {
namespace {

void require(Index needed, Index limit, const char* where) {
  if (needed <= limit) return;
  throw InputError(
      fmt::format("the job needs {} of memory {} {}. Use more hosts, a larger parallel.num_microbatches or a smaller "
                  "model; `vit_train describe` shows where the memory goes",
                  format_bytes(needed), where, format_bytes(limit)));
}

// These limits are for each process, and count what it has mapped already.
void check_ulimits(Index bytes) {
  std::array<Index, 6> pages{};  // the first is the address space, and the last the data
  std::ifstream statm("/proc/self/statm");
  for (Index& count : pages) statm >> count;
  const auto check = [&](auto resource, Index mapped, const char* where) {
    rlimit limit{};
    if (getrlimit(resource, &limit) == 0 && limit.rlim_cur <= rlim_t{std::numeric_limits<Index>::max()})
      require(bytes + mapped * sysconf(_SC_PAGESIZE), static_cast<Index>(limit.rlim_cur), where);
  };
  check(RLIMIT_AS, pages.front(), "in a process that ulimit -v limits to");
  check(RLIMIT_DATA, pages.back(), "in a process that ulimit -d limits to");
}

}  // namespace

Index host_ram_bytes() { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

void require_memory(Index own, Index in_cgroup, Index on_host) {
  struct sysinfo info {};
  const bool known = sysinfo(&info) == 0;
  const auto swap = static_cast<Index>(info.totalswap * info.mem_unit);
  if (known) require(on_host, static_cast<Index>(info.totalram * info.mem_unit) + swap, "on a host that has");
  if (const std::optional<CgroupLimit> cgroup = cgroup_limit(); cgroup && in_cgroup - swap > cgroup->bytes)
    require(in_cgroup, cgroup->bytes, "in a control group (SLURM's --mem, or a container) that is limited to");
  check_ulimits(own);
}

Index peak_resident_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return Index{usage.ru_maxrss} * 1024;
}

}  // namespace vit
