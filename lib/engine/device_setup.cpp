#include "lib/engine/device_setup.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "kernels/cpu/backend.hpp"
#include "lib/base/checksum.hpp"
#include "lib/base/error.hpp"
#include "lib/base/units.hpp"
#include "lib/comm/nccl_transport.hpp"
#include "lib/comm/staged_transport.hpp"
#include "lib/comm/values.hpp"
#include "lib/comm/watchdog.hpp"

namespace vit {
namespace {

constexpr Index kLibraryBytes = Index{64} << 20U;  // the backend's own workspaces

// Ranks take their host's GPUs in turn. Throws RunError on all ranks if any has none.
Gpu find_gpu(const World& world) {
  const auto host = world.gather_on_host({world.rank()});
  const auto place = std::find(host.begin(), host.end(), std::vector<Index>{world.rank()}) - host.begin();
  Gpu gpu;
  world.run_or_fail_on_all_ranks([&] { gpu = select_gpu(static_cast<int>(place)); });
  return gpu;
}

// Of all the ranks on this one's GPU.
struct GpuLoad {
  int sharers = 0;
  Index needed = 0;
  Index free = 0;  // as the last of them to start has found it
};

GpuLoad load_of(const World& world, const Gpu& gpu, Index own_bytes) {
  GpuLoad load{.free = gpu.free_bytes};
  for (const auto& rank :
       world.gather_on_host({gpu.identity[0], gpu.identity[1], own_bytes + kLibraryBytes, gpu.free_bytes})) {
    if (rank[0] == gpu.identity[0] && rank[1] == gpu.identity[1])
      load = {load.sharers + 1, load.needed + rank[2], std::min(load.free, rank[3])};
  }
  return load;
}

// Returns how many ranks are on this one's GPU.
int check_gpu_memory(const World& world, const Gpu& gpu, const Footprint& footprint, Index other_bytes) {
  const GpuLoad load = load_of(world, gpu, footprint.memory() + other_bytes);
  world.run_or_fail_on_all_ranks([&] {
    if (load.needed <= load.free) return;
    throw InputError(fmt::format(
        "the job needs {} on GPU {} ({}) for {}, and {} is free. This rank has {} of parameters, gradients and "
        "optimizer state, and {} of activations and buffers. {}",
        format_bytes(load.needed), gpu.ordinal, gpu.name, counted(load.sharers, "rank"), format_bytes(load.free),
        format_bytes(footprint.parameters + footprint.gradients + footprint.optimizer),
        format_bytes(footprint.activations + footprint.buffers), kGpuMemoryAdvice));
  });
  return load.sharers;
}

// NCCL refuses two ranks on one GPU, unless NCCL_HOSTID tells it that they are on different hosts.
bool shares_gpu_for_nccl(const World& world, const Gpu& gpu) {
  const char* host = std::getenv("NCCL_HOSTID");
  const std::vector<Index> own{gpu.identity[0], gpu.identity[1],
                               static_cast<Index>(checksum(host != nullptr ? host : ""))};
  return std::ranges::count(world.gather_on_host(own), own) > 1;
}

DeviceSetup on_gpu(const Job& job, const World& world, const Connect& over_mpi, const Gpu& gpu, int sharers) {
  const Config& config = job.config;
  // All groups use one transport, since NCCL and a blocking MPI could wait for each other.
  const bool shared = shares_gpu_for_nccl(world, gpu);
  std::array<Index, 2> worst{shared ? sharers : 1, world.size() > 1 && !shared && !has_nccl() ? 1 : 0};
  world.max(worst);
  const bool staged = worst[0] > 1 || worst[1] != 0;

  const bool needs_cudnn = operand_type(config.precision) != DType::f32 || job.model->has_convolutions(config);
  const auto all_gather = [&world](const std::string& own) { return joined_on_all_ranks(world, [&] { return own; }); };
  std::unique_ptr<CudaBackend> owner;
  world.run_or_fail_on_all_ranks([&] {
    owner = make_cuda_backend({.tf32 = config.precision == Precision::tf32,
                               .graphs = config.cuda.graphs && !staged && !config.profile,
                               .cudnn = config.cuda.cudnn && needs_cudnn,
                               .deterministic = config.cuda.deterministic,
                               .autotunes = !config.cuda.deterministic && worst[0] == 1,
                               .all_gather = all_gather,
                               .profile = config.profile,
                               .sharers = sharers});
  });
  // A rank that waits for its GPU lets MPI progress, and keeps watch for a hang.
  const auto watch = std::make_shared<CudaBackend::Check>([timer = WaitTimer()](bool begins) mutable {
    if (begins) timer = {};
    timer.poll();
  });
  owner->while_waiting(watch);
  const auto connect = [&backend = *owner, over_mpi, staged, rank = world.rank()](const std::vector<int>& ranks) {
    const auto size = static_cast<int>(ranks.size());
    const auto index = static_cast<int>(std::find(ranks.begin(), ranks.end(), rank) - ranks.begin());
    std::unique_ptr<Transport> host = over_mpi(ranks);
    return staged ? make_staged_transport(backend, std::move(host), size, index)
                  : make_nccl_transport(backend, *host, size, index);
  };

  std::string description = owner->description();
  if (worst[0] > 1) {
    description += fmt::format("; up to {} ranks share a GPU, so traffic goes through the host", worst[0]);
  } else if (world.size() > 1) {
    description += staged ? "; NCCL cannot be loaded, so traffic goes through the host" : ", NCCL";
  }
  CudaBackend* backend = owner.get();
  return {std::move(owner), connect, description, false, watch, backend};
}

}  // namespace

bool has_bf16_gpus(const Config& config, const World& world) try {
  Index lacks = config.device != Device::cpu && find_gpu(world).has_bf16 ? 0 : 1;
  world.max({&lacks, 1});
  return lacks == 0;
} catch (const RunError&) {
  return false;
}

// A sixteenth of the memory is left for the workspace and NCCL's buffers.
void fit_logits_to_gpus(Job& job, Footprint& footprint, const World& world, Index other_bytes) try {
  constexpr Index kLeastRows = 256;
  if (job.config.device == Device::cpu) return;
  const Gpu gpu = find_gpu(world);
  while (job.logit_rows > kLeastRows) {
    const GpuLoad load = load_of(world, gpu, footprint.memory() + other_bytes);
    Index is_short = load.needed > load.free / 16 * 15 ? 1 : 0;
    world.max({&is_short, 1});
    if (is_short == 0) return;
    job.logit_rows /= 2;
    footprint = dry_run(job, world.rank());
  }
} catch (const RunError&) {
  return;  // there is no GPU, which `set_up_device` reports
}

DeviceSetup set_up_device(const Job& job, const World& world, const Connect& over_mpi, int threads,
                          const Footprint& footprint, Index other_bytes) {
  const Config& config = job.config;
  std::optional<Gpu> gpu;
  std::string why_cpu;
  try {
    if (config.device != Device::cpu) gpu = find_gpu(world);
  } catch (const RunError& cause) {
    if (config.device == Device::cuda)
      throw InputError(fmt::format("{}, but {}", config.quote("device"), cause.what()));
    why_cpu = fmt::format("; no GPU is used, because {}", cause.what());
  }
  if (gpu) return on_gpu(job, world, over_mpi, *gpu, check_gpu_memory(world, *gpu, footprint, other_bytes));

  DeviceSetup setup{make_cpu_backend(threads), over_mpi};
  setup.description = setup.backend->description() + " per rank" + why_cpu;
  return setup;
}

}  // namespace vit
