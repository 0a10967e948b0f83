#include "lib/comm/host.hpp"

#include <fmt/format.h>
#include <omp.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "lib/comm/launcher.hpp"
#include "lib/io/file.hpp"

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

// Ranks divide the quota of their control group, and all on the host get the smallest share, or 1.
Index threads_in_quota(const World& world, const std::optional<CpuQuota>& own) {
  const auto host = world.gather_on_host({own ? own->millicpus : 0, own ? own->group : 0});
  Index threads = CPU_SETSIZE;
  for (const auto& quota : host) {
    if (quota[0] > 0) threads = std::min(threads, quota[0] / (1000 * std::ranges::count(host, quota)));
  }
  return std::max<Index>(1, threads);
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

Cores survey_cores(const World& world) {
  const CpuMask own = own_cpus();
  const CpuMask offered = cpus_of(launcher());
  const std::vector<CpuMask> host = world.gather_on_host(own);
  Cores cores{.threads = fair_threads(host), .ranks = static_cast<int>(host.size()), .usable = 0, .offered = 0};
  for (std::size_t cpu = 0; cpu < own.size(); ++cpu) {
    cores.usable += sharers(cpu, host) > 0 ? 1 : 0;
    cores.offered += static_cast<int>(offered[cpu]);
  }
  const std::optional<CpuQuota> quota = cpu_quota();
  cores.threads = static_cast<int>(std::min<Index>(cores.threads, threads_in_quota(world, quota)));
  if (quota) cores.offered = static_cast<int>(std::min<Index>(cores.offered, quota->millicpus / 1000));
  if (const char* text = std::getenv("OMP_NUM_THREADS")) {
    const auto asked = static_cast<int>(std::strtol(text, nullptr, 10));
    if (asked > 0) cores.threads = asked;
  }
  cores.threads = std::min(cores.threads, omp_get_thread_limit());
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
