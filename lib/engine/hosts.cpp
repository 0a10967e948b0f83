#include "lib/engine/hosts.hpp"

#include <omp.h>
#include <sched.h>

#include <cstdlib>

#include "lib/platform/cores.hpp"
#include "lib/platform/launcher.hpp"
#include "lib/platform/memory.hpp"
#include "lib/platform/signals.hpp"

namespace vit {
namespace {

// Ranks divide the quota of their control group, and all on the host get the smallest share, or 1.
Index threads_in_quota(const World& world, const std::optional<CpuQuota>& own) {
  const auto host = world.gather_on_host({own ? own->millicpus : 0, own ? own->group : 0});
  Index threads = CPU_SETSIZE;
  for (const auto& quota : host) {
    const Index sharers = std::max<Index>(1, std::ranges::count(host, quota));
    if (quota[0] > 0) threads = std::min(threads, quota[0] / (1000 * sharers));
  }
  return std::max<Index>(1, threads);
}

}  // namespace

Cores survey_cores(const World& world) {
  const CpuMask own = own_cpus();
  const CpuMask offered = cpus_of(mpirun_pid());
  const std::vector<CpuMask> host = world.gather_on_host(own);
  Cores cores{.threads = fair_threads(host), .ranks = static_cast<int>(host.size()), .usable = 0, .offered = 0};
  for (std::size_t cpu = 0; cpu < own.size(); ++cpu) {
    cores.usable += count_sharers(cpu, host) > 0 ? 1 : 0;
    cores.offered += static_cast<int>(offered[cpu]);
  }
  const std::optional<CpuQuota> quota = cpu_quota();
  cores.threads = static_cast<int>(std::min<Index>(cores.threads, threads_in_quota(world, quota)));
  if (quota) cores.offered = static_cast<int>(std::min<Index>(cores.offered, quota->millicpus / 1000));
  if (const char* text = std::getenv("OMP_NUM_THREADS")) {
    const auto asked = static_cast<int>(std::strtol(text, nullptr, 10));
    if (asked > 0) cores.threads = asked;
  }
  // Ranks that repeat a matmul or a convolution round alike only on equal numbers of threads.
  Index negated = -std::min(cores.threads, omp_get_thread_limit());
  world.max({&negated, 1});
  cores.threads = static_cast<int>(-negated);
  return cores;
}

// The number of a host is that of its lowest rank.
Hosts survey_hosts(const World& world) {
  Hosts hosts(world.size());
  hosts[world.rank()] = world.gather_on_host({world.rank()})[0][0];
  world.max(hosts);
  return hosts;
}

void check_host_memory(const World& world, Index bytes) {
  const std::optional<CgroupLimit> cgroup = cgroup_limit();
  Index on_host = 0;
  Index in_cgroup = 0;
  for (const auto& rank : world.gather_on_host({bytes, cgroup ? cgroup->group : 0})) {
    on_host += rank[0];
    if (cgroup && rank[1] == cgroup->group) in_cgroup += rank[0];
  }
  world.run_or_fail_on_all_ranks([&] { require_memory(bytes, in_cgroup, on_host); });
}

const char* agree_on_stop(const World& world) {
  Index signal = noted_stop_signal();
  world.max({&signal, 1});
  return stop_signal_name(static_cast<int>(signal));
}

}  // namespace vit
