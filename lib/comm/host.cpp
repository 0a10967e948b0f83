#include "lib/comm/host.hpp"

#include <fmt/format.h>
#include <omp.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace vit {
namespace {

constexpr const char* kMpirunSign = "OMPI_COMM_WORLD_RANK";

std::string read_proc(pid_t pid, const char* name) {
  std::ifstream file(fmt::format("/proc/{}/{}", pid, name));
  std::string text;
  std::getline(file, text, '\x01');  // a byte that these files do not hold
  return text;
}

// mpirun, or its daemon on another host: the nearest ancestor that it did not start. 0 without one.
pid_t launcher() {
  if (std::getenv(kMpirunSign) == nullptr) return 0;
  pid_t pid = getppid();
  while (pid > 1 && read_proc(pid, "environ").find(kMpirunSign) != std::string::npos) {
    const std::string status = read_proc(pid, "status");
    const std::size_t field = status.find("PPid:");
    pid = field == std::string::npos ? 0 : std::stoi(status.substr(field + 5));
  }
  return pid;
}

CpuMask cpus_of(pid_t pid) {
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

int sharers(std::size_t cpu, const std::vector<CpuMask>& host) {
  return static_cast<int>(std::count_if(host.begin(), host.end(), [&](const CpuMask& mask) { return mask[cpu] != 0; }));
}

}  // namespace

int fair_threads(const std::vector<CpuMask>& host) {
  std::vector<double> shares(host.size(), 1e-6);  // so that three thirds make one
  for (std::size_t cpu = 0; cpu < host.front().size(); ++cpu) {
    const double part = 1.0 / std::max(1, sharers(cpu, host));
    for (std::size_t rank = 0; rank < host.size(); ++rank) shares[rank] += host[rank][cpu] != 0 ? part : 0;
  }
  return std::max(1, static_cast<int>(*std::min_element(shares.begin(), shares.end())));
}

Cores survey_cores(const World& world) {
  const CpuMask own = own_cpus();
  const CpuMask offered = cpus_of(launcher());
  const std::vector<CpuMask> host = world.gather_on_host(own);
  Cores cores{.threads = fair_threads(host), .ranks = static_cast<int>(host.size()), .usable = 0, .offered = 0};
  for (std::size_t cpu = 0; cpu < own.size(); ++cpu) {
    cores.usable += sharers(cpu, host) > 0 ? 1 : 0;
    cores.offered += static_cast<int>(offered[cpu]);
  }
  if (const char* text = std::getenv("OMP_NUM_THREADS")) {
    const auto asked = static_cast<int>(std::strtol(text, nullptr, 10));
    if (asked > 0) cores.threads = asked;
  }
  return cores;
}

// A host goes by its lowest rank.
Hosts survey_hosts(const World& world) {
  Hosts hosts(world.size());
  hosts[world.rank()] = world.gather_on_host({world.rank()})[0][0];
  world.max(hosts);
  return hosts;
}

bool output_is_terminal() {
  const char* term = std::getenv("TERM");
  if (isatty(STDOUT_FILENO) == 0 || term == nullptr || std::string_view(term) == "dumb") return false;
  if (std::getenv(kMpirunSign) == nullptr) return true;
  std::error_code unreadable;
  const std::string target = std::filesystem::read_symlink(fmt::format("/proc/{}/fd/1", launcher()), unreadable);
  return target.starts_with("/dev/pts/") || target.starts_with("/dev/tty");
}

Index peak_resident_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return Index{usage.ru_maxrss} * 1024;
}

}  // namespace vit
