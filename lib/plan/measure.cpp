#include "lib/plan/measure.hpp"

#include <fmt/format.h>

#include <chrono>
#include <cmath>
#include <ctime>
#include <numeric>
#include <utility>

#include "kernels/cpu/matmul_memory.hpp"
#include "kernels/cuda/backend.hpp"
#include "kernels/work.hpp"
#include "lib/base/error.hpp"
#include "lib/base/units.hpp"
#include "lib/comm/rounds.hpp"
#include "lib/engine/device_setup.hpp"
#include "lib/engine/hosts.hpp"
#include "lib/models/load_config.hpp"
#include "lib/models/registry.hpp"
#include "lib/plan/step_cost.hpp"
#include "lib/platform/memory.hpp"

namespace vit {
namespace {

constexpr Index kPoolBytes = Index{96} << 20U;  // more than a cache holds
constexpr Index kGpuPoolBytes = Index{1} << 30U;
constexpr double kSample = 0.005;  // the seconds for which a probe runs in each round
constexpr int kRounds = 10;

// Runs operations on tensors that are new to the cache, as most of a step's are.
class Meter {
 public:
  Meter(Backend& backend, const World& world, Index bytes)
      : backend_(backend), world_(world), storage_(backend), pool_(storage_.take(1, bytes, DType::u8)) {
    const StepState first{.step = 1};
    backend.run(Upload{&first, state_});
  }

  const StepState* state() const { return state_.row<StepState>(0); }
  const Totals* totals() const { return totals_.row<Totals>(0); }
  Index room() const { return pool_.bytes(); }

  Tensor take(Index rows, Index cols, DType dtype = DType::f32) {
    const Index bytes = round_up(rows * cols * size_of(dtype), kAlignment);
    if (used_ + bytes > room()) used_ = 0;
    return {pool_.data + std::exchange(used_, used_ + bytes), dtype, rows, cols};
  }

  void run(const Op& op) {
    const Work work = work_of(op);
    work_.flops += work.flops;
    work_.bytes += work.bytes;
    ++operations_;
    backend_.run(op);
  }

  // Fills the pool with random numbers, because a GPU runs faster on zeros. The bits are finite numbers in every type.
  void fill() {
    std::vector<std::uint32_t> words(Index{1} << 18U);
    const RandomStream random{0, Purpose::initial_weights};
    for (std::size_t i = 0; i < words.size(); ++i) words[i] = (random.draw(0, i)[0] & 0x83FF83FFU) | 0x38003800U;
    const auto step = static_cast<Index>(words.size() * sizeof(words[0]));
    for (Index first = 0; first < room(); first += step)
      backend_.run(Upload{words.data(), pool_.col_range({first, first + step})});
  }

  struct Probe {
    std::function<void()> work;
    Index repeats = 1;
    std::vector<double> samples;  // ascending
    Work each{};
    double operations = 0;

    // A step pays for its share of short stalls, so this is a mean. The longest stall is left out, as chance.
    double seconds() const {
      const auto count = std::max<Index>(1, std::ssize(samples) - 1);
      return std::accumulate(samples.begin(), samples.begin() + count, 0.0) / static_cast<double>(count);
    }
  };

  // Finds how often `work` must be repeated to be timed. Every rank gets the same number.
  Probe prepare(const std::function<void()>& work) {
    Probe probe{work};
    work_ = {};
    operations_ = 0;
    time(probe);  // which may compile a kernel
    probe.each = work_;
    probe.operations = operations_;
    double seconds = time(probe);
    while (seconds * static_cast<double>(probe.repeats) < kSample / 4) {
      probe.repeats *= 4;
      seconds = time(probe);
    }
    probe.repeats = static_cast<Index>(std::ceil(kSample / seconds));
    probe.samples = {seconds};
    return probe;
  }

  void sample(Probe& probe) {
    const double seconds = time(probe);
    probe.samples.insert(std::upper_bound(probe.samples.begin(), probe.samples.end(), seconds), seconds);
  }

 private:
  // The seconds of one repeat on the slowest rank, since a step would wait for that rank.
  double time(const Probe& probe) {
    world_.run_or_fail_on_all_ranks([] {});
    const auto start = std::chrono::steady_clock::now();
    for (Index i = 0; i < probe.repeats; ++i) probe.work();
    Totals unused;
    backend_.run(Download{totals_, &unused});
    std::array<Index, 1> nanoseconds{std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count()};
    world_.max(nanoseconds);
    return 1e-9 * static_cast<double>(nanoseconds[0]) / static_cast<double>(probe.repeats);
  }

  Backend& backend_;
  const World& world_;
  Storage storage_;
  Tensor pool_;
  Tensor state_ = storage_.take(1, sizeof(StepState), DType::u8);
  Tensor totals_ = storage_.take(1, sizeof(Totals), DType::u8);
  Index used_ = 0;
  Work work_{};
  double operations_ = 0;
};

// A layer's three matmuls. Results go to a tensor of their own, so that the operands stay as they are.
void matmuls(Meter& meter, const Tensor& results, Index size, DType dtype) {
  const auto result = [&](DType type) { return Tensor{results.data, type, size, size}; };
  const Tensor x = meter.take(size, size, dtype);
  const Tensor w = meter.take(size, size, dtype);
  const Tensor dy = meter.take(size, size, dtype);
  meter.run(MatMul{.a = x, .b = w, .out = result(dtype)});
  meter.run(MatMul{.a = dy, .b = w, .out = result(DType::f32), .transpose_b = true});
  meter.run(MatMul{.a = x, .b = dy, .out = result(DType::f32), .transpose_a = true, .accumulate = true});
}

void attention(Meter& meter, Arena& results, Index samples, DType dtype) {
  constexpr Index kHeads = 4;
  constexpr Index kTokens = 101;
  constexpr Index kDim = 48;
  const Arena::Scope scope(results);
  const Tensor qkv = meter.take(samples * kTokens, kHeads * 3 * kDim, dtype);
  const Tensor d_qkv = results.take(qkv.rows, qkv.cols, dtype);
  const auto views = [](const Tensor& all) {
    return Qkv{{all, 0, 3 * kDim}, {all, kDim, 3 * kDim}, {all, 2 * kDim, 3 * kDim}};
  };
  const Attention op{.shape = {{0, samples}, {0, kHeads}, {0, kTokens}, {0, kTokens}, kHeads, kTokens, kDim},
                     .qkv = views(qkv),
                     .out = results.take(qkv.rows, kHeads * kDim, dtype),
                     .log_sum_exp = results.take(samples * kHeads, kTokens, DType::f32)};
  meter.run(op);
  meter.run(AttentionBackward{op, meter.take(qkv.rows, op.out.cols, dtype), views(d_qkv)});
}

void passes(Meter& meter, Index rows) {
  constexpr Index kCols = 768;
  const auto matrix = [&] { return meter.take(rows, kCols); };
  const auto vector = [&] { return meter.take(1, rows * kCols); };
  const Tensor gain = meter.take(1, kCols);
  const Tensor x = matrix();
  const Tensor y = matrix();
  meter.run(LayerNorm{x, {}, gain, gain, 1e-6F, matrix(), meter.take(rows, 1), y});
  meter.run(Gelu{GeluForm::erf, y, matrix()});
  meter.run(DropoutAdd{.from = y, .to = x, .plus = x});
  meter.run(
      AdamW{{vector(), vector(), {}, 0, 0, meter.state(), meter.totals()}, vector(), vector(), 0.9, 0.999, 1e-8F});
}

void dropout(Meter& meter, Index rows) {
  constexpr Index kCols = 1024;
  meter.run(DropoutAdd{.from = meter.take(rows, kCols),
                       .to = meter.take(rows, kCols),
                       .dropout = {0.1F, {}, meter.state()},
                       .offset = {0, {0, rows}, rows, 0, kCols}});
}

// The ranks of this host, and one rank of each host.
std::array<std::vector<int>, 2> neighbours(const World& world) {
  const Hosts hosts = survey_hosts(world);
  std::map<Index, std::vector<int>> by_host;
  for (int rank = 0; rank < world.size(); ++rank) by_host[hosts[rank]].push_back(rank);
  const std::vector<int>& near = by_host[hosts[world.rank()]];
  const auto place = std::find(near.begin(), near.end(), world.rank()) - near.begin();
  std::vector<int> far;
  for (const auto& [host, ranks] : by_host) {
    if (ranks.size() != near.size()) throw InputError("measure needs the same number of ranks on every host");
    far.push_back(ranks[place]);
  }
  return {near, far};
}

double seconds_on(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

Index host_memory() {
  const Index all = host_ram_bytes();
  return std::min(all, cgroup_limit().value_or(CgroupLimit{all, 0}).bytes);
}

// Fills in a machine's rates. Each probe comes with a function that turns its time into a figure, which may use the
// figures of the probes before it.
class Survey {
 public:
  Survey(Machine& machine, Backend& backend, const World& world)
      : machine_(machine),
        backend_(backend),
        meter_(backend, world, machine.device == Device::cpu ? kPoolBytes : kGpuPoolBytes),
        results_(backend, meter_.room() / 4),
        rows_(meter_.room() / (96 << 10U)) {}

  void add_passes() {
    meter_.fill();
    add([this] { passes(meter_, 1); },
        [this](const Probe& probe) { machine_.operation_us = 1e6 * probe.seconds() / probe.operations; });
    add([this] { passes(meter_, rows_); },
        [this](const Probe& probe) { machine_.memory_gb_per_second = giga(probe.each.bytes, probe, 0); });
    add([this] { dropout(meter_, rows_); },
        [this](const Probe& probe) {
          machine_.dropout_giga_per_second = giga(probe.each.bytes / 8, probe, probe.each.bytes);
        });
  }

  // Sizes grow until a matmul takes long, or has no room.
  void add_matmuls() {
    constexpr std::array kMeasured{Precision::fp32, Precision::bf16, Precision::fp16};
    meter_.fill();
    const Tensor result = results_.take(1, meter_.room() / 64 * 9, DType::u8);
    double slowest = 0;
    for (Index size = 16; 4 * size * size <= result.bytes(); size *= size == 16 ? 3 : 2) {
      if (size > 384 && slowest > 4 * kSample) break;
      slowest = 0;
      machine_.matmul_sizes.push_back(size);
      for (const Precision precision : kMeasured) {
        std::vector<double>& gflops = machine_.at(precision).matmul_gflops;
        add([=, this] { matmuls(meter_, result, size, operand_type(precision)); },
            [this, &gflops](const Probe& probe) { gflops.push_back(giga(probe.each.flops, probe, 0)); });
        slowest = std::max(slowest, probes_.back().first.seconds());
      }
    }
    for (const Precision precision : kMeasured) {
      add([=, this] { attention(meter_, results_, rows_ / 64, operand_type(precision)); },
          [=, this](const Probe& probe) {
            machine_.at(precision).attention_gflops = giga(probe.each.flops, probe, probe.each.bytes);
          });
    }
  }

  void add_link(Machine::Link& link, const Connect& connect, const std::vector<int>& ranks) {
    if (ranks.size() == 1) return;
    if (!zeros_.given()) zeros_ = results_.take(1, meter_.room() / 96, DType::f32);
    Transport* transport = transports_.emplace_back(connect(ranks)).get();
    const auto reduce = [this, transport](Index size) {
      backend_.run(Zero{zeros_.col_range({0, size})});  // so that it is in this rank's cache, as a result would be
      transport->wait(transport->start(all_reduce(zeros_.col_range({0, size}))));
    };
    const auto members = static_cast<double>(ranks.size());
    const double sent = 2 * static_cast<double>(zeros_.bytes()) * (members - 1) / members;
    const double hops =
        2 * (machine_.device == Device::cpu ? count_levels(static_cast<int>(ranks.size())) : std::log2(members));
    add([reduce] { reduce(16); },
        [hops, &link](const Probe& probe) { link.latency_us = 1e6 * probe.seconds() / hops; });
    add([reduce, this] { reduce(zeros_.cols); },
        [sent, &link](const Probe& probe) { link.gb_per_second = 1e-9 * sent / probe.seconds(); });
  }

  // On a CPU, operations push one another's data out of the caches, and ranks drift apart. So the rates are finally
  // scaled to give the true time of a whole data-parallel step of a small model.
  void add_step(const Connect& connect, const World& world) {
    constexpr Index kRows = 1000;  // of a rank's stream, which are enough for the matmuls to reach their rate
    Config config = load_config(std::nullopt, {"model.hidden_size=288", "model.num_hidden_layers=4",
                                               "model.num_attention_heads=6", "model.intermediate_size=1152"});
    config.train.batch_size = ceil_div(kRows, model_of(config).stream(config).tokens) * world.size();
    const Job& job = job_.emplace(make_job(config, world.size()));
    worker_.emplace(job, world.rank(), backend_, connect, dry_run(job, world.rank()).arenas);
    add([this, &job] { worker_->step({.size = job.config.train.batch_size}, 1, 0); },
        [this, &job](const Probe& probe) {
          const Spent spent = step_cost(job, machine_).spent;
          machine_.scale_rates(spent.computing() /
                               std::max(probe.seconds() - spent.all_traffic(), probe.seconds() / 10));
        });
  }

  // The probes take turns, so that a machine whose speed drifts gives all figures from the same moments.
  void run() {
    for (int round = 0; round < kRounds; ++round) {
      meter_.fill();
      for (std::size_t i = probes_.size(); i-- > 0;) meter_.sample(probes_[i].first);  // the passes spoil the values
    }
    for (const auto& [probe, use] : probes_) use(probe);

    // A backend has TF32 or exact matmuls, not both. Tensor cores run TF32 at half the 16-bit rate.
    std::vector<double>& tf32 = (machine_.at(Precision::tf32) = machine_.at(Precision::fp32)).matmul_gflops;
    if (!backend_.accelerates(Precision::tf32)) return;
    for (std::size_t i = 0; i < tf32.size(); ++i) tf32[i] = machine_.at(Precision::fp16).matmul_gflops[i] / 2;
  }

 private:
  using Probe = Meter::Probe;
  using Use = std::function<void(const Probe&)>;

  void add(const std::function<void()>& work, const Use& use) { probes_.emplace_back(meter_.prepare(work), use); }

  // Billions of `count` a second, leaving out the time that the SimulatedBackend charges for separately.
  double giga(double count, const Probe& probe, double passed_bytes) const {
    const double known = probe.operations * machine_.operation_us * 1e-6 +
                         (passed_bytes > 0 ? passed_bytes / (machine_.memory_gb_per_second * 1e9) : 0);
    return 1e-9 * count / std::max(probe.seconds() - known, probe.seconds() / 10);
  }

  Machine& machine_;
  Backend& backend_;
  Meter meter_;
  Arena results_;
  Index rows_;  // of an activation
  Tensor zeros_;
  std::optional<Job> job_;
  std::optional<Worker> worker_;
  std::vector<std::unique_ptr<Transport>> transports_;
  std::vector<std::pair<Probe, Use>> probes_;
};

}  // namespace

std::string measure_machine(const Config& config, const World& world) {
  const Cores cores = survey_cores(world);
  const auto [near, far] = neighbours(world);
  Config half = config;
  half.precision = Precision::bf16;  // lets a GPU use cuDNN
  half.parallel = {};                // the config's layout plays no part
  const Job job = make_job(half, world.size());
  const DeviceSetup setup = set_up_device(job, world, world.connector(), cores.threads, {}, 2 * kGpuPoolBytes);
  Backend& backend = *setup.backend;

  Machine machine;
  machine.description =
      fmt::format("measured with {} on {} ({}){}{}", counted(world.size(), "rank"), counted(std::ssize(far), "host"),
                  backend.description(), near.size() > 1 ? "" : "; links within a host are assumed",
                  far.size() > 1 ? "" : "; links between hosts are assumed");
  // One process with many threads stands for as many ranks.
  const int slots = setup.on_cpu && world.size() == 1 ? cores.threads : 1;
  const int ranks = slots * cores.ranks;
  machine.ranks_per_host = ranks;
  machine.between_hosts = {10, 12.5 / ranks};
  if (setup.on_cpu) {
    constexpr Index kIdleRank = Index{32} << 20U;
    check_host_memory(world, 4 * kPoolBytes);
    machine.memory_gib = static_cast<double>(host_memory() - ranks * kIdleRank) * 0x1p-30 / ranks;
    machine.within_host = {1, 5};
    const auto policy = cpu::MatMulPolicy::of_this_cpu();
    machine.cpu.bf16_on_onednn = policy.bf16_on_onednn;
    machine.cpu.all_on_onednn = !policy.has_tiles;
  } else {
    constexpr double kUsable = 0.95;  // NCCL and the backend take the rest
    const auto place = std::find(near.begin(), near.end(), world.rank()) - near.begin();
    machine.device = Device::cuda;
    machine.memory_gib = kUsable * static_cast<double>(select_gpu(static_cast<int>(place)).free_bytes) * 0x1p-30;
    machine.within_host = {5, 20};
  }

  Survey survey(machine, backend, world);
  survey.add_passes();
  survey.add_matmuls();
  survey.add_link(machine.within_host, setup.connect, near);
  survey.add_link(machine.between_hosts, setup.connect, far);
  if (setup.on_cpu) survey.add_step(setup.connect, world);
  const double start = seconds_on(CLOCK_MONOTONIC);
  const double start_on_core = seconds_on(CLOCK_THREAD_CPUTIME_ID);
  World::guard([&] { survey.run(); });
  const double on_core = seconds_on(CLOCK_THREAD_CPUTIME_ID) - start_on_core;
  if (setup.on_cpu && on_core < 0.8 * (seconds_on(CLOCK_MONOTONIC) - start))
    machine.description += "; the cores were shared, so the rates are low";
  machine.scale_rates(1 / machine.speedup(slots));
  return machine.to_yaml();
}

}  // namespace vit
