#include "lib/platform/cores.hpp"

#include <omp.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "lib/base/file.hpp"
#include "lib/platform/launcher.hpp"

namespace vit {

CpuMask cpus_of(int pid) {
  cpu_set_t set;
  CPU_ZERO(&set);
  sched_getaffinity(pid, sizeof set, &set);
  CpuMask mask(CPU_SETSIZE);
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) mask[cpu] = CPU_ISSET(cpu, &set) ? 1 : 0;
  return mask;
}

// Under OMP_PROC_BIND or OMP_PLACES, OpenMP has already narrowed this thread to the first of the process's places.
CpuMask own_cpus() {
  CpuMask mask = cpus_of(0);
  for (int place = 0; place < omp_get_num_places(); ++place) {
    std::vector<int> cpus(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, cpus.data());
    for (const int cpu : cpus) mask.at(cpu) = 1;
  }
  return mask;
}

int count_sharers(std::size_t cpu, const std::vector<CpuMask>& host) {
  return static_cast<int>(std::count_if(host.begin(), host.end(), [&](const CpuMask& mask) { return mask[cpu] != 0; }));
}

int fair_threads(const std::vector<CpuMask>& host) {
  std::vector<double> shares(host.size(), 1e-6);  // so that three thirds make one
  for (std::size_t cpu = 0; cpu < host.front().size(); ++cpu) {
    const double part = 1.0 / std::max(1, count_sharers(cpu, host));
    for (std::size_t rank = 0; rank < host.size(); ++rank) shares[rank] += host[rank][cpu] != 0 ? part : 0;
  }
  return std::max(1, static_cast<int>(*std::min_element(shares.begin(), shares.end())));
}

void drop_openmp_binding() {
  const char* asked = std::getenv("OMP_PROC_BIND");
  const bool dropped = asked != nullptr && std::string_view(asked) == "false";
  if (launched_ranks() < 2 || dropped || omp_get_proc_bind() == omp_proc_bind_false) return;
  const CpuMask own = own_cpus();
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (own[cpu] != 0) CPU_SET(cpu, &set);
  }
  sched_setaffinity(0, sizeof set, &set);
  setenv("OMP_PROC_BIND", "false", 1);
  for (const char* name : {"OMP_PLACES", "GOMP_CPU_AFFINITY"}) unsetenv(name);

  // Unlike argv, these also hold a dynamic loader that was run by its name.
  std::string line = read_text("/proc/self/cmdline", Index{1} << 30U);
  std::vector<char*> words;
  for (std::size_t at = 0; at < line.size(); at = line.find('\0', at) + 1) words.push_back(&line[at]);
  words.push_back(nullptr);
  execv(std::filesystem::read_symlink("/proc/self/exe").c_str(), words.data());
  throw std::system_error(errno, std::generic_category(), "cannot start again without OMP_PROC_BIND");
}

}  // namespace vit
