#include "lib/comm/memory.hpp"

#include <fmt/format.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <array>
#include <fstream>

#include "lib/io/error.hpp"
#include "lib/io/units.hpp"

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

void check_host_memory(const World& world, Index bytes) {
  const std::optional<CgroupLimit> cgroup = cgroup_limit();
  const auto host = world.gather_on_host({bytes, cgroup ? cgroup->group : 0});
  world.together([&] {
    Index on_host = 0;
    Index in_cgroup = 0;
    for (const auto& rank : host) {
      on_host += rank[0];
      if (cgroup && rank[1] == cgroup->group) in_cgroup += rank[0];
    }
    struct sysinfo info {};
    const bool known = sysinfo(&info) == 0;
    const auto swap = static_cast<Index>(info.totalswap * info.mem_unit);
    if (known) require(on_host, static_cast<Index>(info.totalram * info.mem_unit) + swap, "on a host that has");
    if (cgroup && in_cgroup - swap > cgroup->bytes)
      require(in_cgroup, cgroup->bytes, "in a control group (SLURM's --mem, or a container) that is limited to");
    check_ulimits(bytes);
  });
}

}  // namespace vit
