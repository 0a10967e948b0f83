#include "lib/plan/simulated_backend.hpp"

#include <cmath>

#include "kernels/arena.hpp"
#include "kernels/cuda/rules.hpp"
#include "kernels/work.hpp"
#include "lib/comm/rounds.hpp"
#include "lib/plan/gpu_detours.hpp"

namespace vit {
namespace {

const Attention* attention_of(const Op& op) {
  const auto* backward = std::get_if<AttentionBackward>(&op);
  return backward != nullptr ? &backward->forward : std::get_if<Attention>(&op);
}

// The operation itself if it is a DropoutAdd, or else the one that is fused into it, if any.
const DropoutAdd* copy_of(const Op& op) {
  if (const auto* matmul = std::get_if<MatMul>(&op)) return std::get_if<DropoutAdd>(&matmul->epilogue);
  const auto* norm = std::get_if<LayerNormBackward>(&op);
  return norm != nullptr ? &norm->branch : std::get_if<DropoutAdd>(&op);
}

// The rate of a matmul or a convolution includes reading its operands and writing its result, but no epilogue.
double bytes_outside_rate(const Op& op, const Work& work) {
  if (const auto* matmul = std::get_if<MatMul>(&op))
    return work.bytes - static_cast<double>(matmul->a.bytes() + matmul->b.bytes() + matmul->out.bytes());
  return std::holds_alternative<Convolve>(op) || std::holds_alternative<GroupedMatMul>(op) ? 0 : work.bytes;
}

// How many elements get a dropout mask. Attention draws one for each pair of a query and a key that it multiplies.
double random_draws(const Op& op, double flops) {
  if (const DropoutAdd* copy = copy_of(op)) return copy->dropout.active() ? static_cast<double>(copy->to.size()) : 0;
  const Attention* attention = attention_of(op);
  if (attention == nullptr || !attention->dropout.active()) return 0;
  return flops / static_cast<double>((std::holds_alternative<Attention>(op) ? 4 : 8) * attention->shape.head_dim);
}

}  // namespace

double Spent::all_traffic() const {
  double total = 0;
  for (const auto& [axes, seconds] : traffic) total += seconds;
  return total;
}

// Hosts are filled in the order of the ranks.
class SimulatedBackend::SimulatedTransport final : public Transport {
 public:
  SimulatedTransport(SimulatedBackend& simulator, const Place& place, const std::vector<int>& ranks,
                     Listener before_exchange)
      : simulator_(simulator),
        machine_(simulator.machine_),
        ranks_(ranks),
        host_(place.rank() / machine_.ranks_per_host),
        axes_(place.mesh().axes_of(ranks)),
        before_exchange_(std::move(before_exchange)) {
    const Mesh& mesh = place.mesh();
    Index span = 1;  // every group lies in an aligned run of this many ranks
    for (const Axis axis : axes_) span = std::max<Index>(span, Index{mesh.size(axis)} * mesh.stride(axis));
    if (mesh.ranks() <= machine_.ranks_per_host || machine_.ranks_per_host % span == 0) return;
    // This group may be on one host while others like it are not, and the step waits for those.
    const auto near = std::count_if(ranks.begin(), ranks.end(), [this](int rank) { return is_near(rank); });
    hosts_ = static_cast<double>(std::max<Index>(2, ceil_div(std::ssize(ranks), near)));
  }

  int start(const Collective& collective) override {
    return send(machine_.device == Device::cpu ? in_teams(collective) : in_ring(collective), hosts_ > 1);
  }

  int start(std::span<const Message> messages) override {
    if (before_exchange_) before_exchange_(axes_);
    std::array<double, 2> seconds{};  // out and in, which go on at once
    double latency = 0;
    bool crosses = false;
    for (const Message& message : messages) {
      const bool near = is_near(ranks_[message.peer]);
      const Machine::Link& link = near ? machine_.within_host : machine_.between_hosts;
      seconds.at(static_cast<std::size_t>(message.direction)) +=
          static_cast<double>(message.data.bytes()) / (link.gb_per_second * 1e9);
      latency = std::max(latency, link.latency_us * 1e-6);
      crosses = crosses || !near;
    }
    return messages.empty() ? kArrived : send({std::max(seconds[0], seconds[1]), latency}, crosses);
  }

  void wait(int ticket) override {
    if (ticket != kArrived) stall(arrivals_[ticket] - simulator_.now_);
  }

 private:
  static constexpr int kArrived = -1;

  struct Seconds {
    double busy = 0;  // during which the link carries nothing else
    double latency = 0;

    double all() const { return busy + latency; }
  };

  bool is_near(int rank) const { return rank / machine_.ranks_per_host == host_; }

  // The time of the rounds in lib/comm/rounds.hpp, which MPI runs. Members on one host are taken to be neighbours in
  // the group.
  Seconds in_teams(const Collective& collective) const {
    const double passes = collective.kind == Collective::Kind::all_reduce ? 2 : 1;
    const auto members = static_cast<int>(ranks_.size());
    const double piece =
        passes * static_cast<double>(longest_piece(collective, members) * size_of(collective.data.dtype));
    Seconds seconds;
    for (int stride = 1, size = 1; stride < members; stride *= size) {
      size = team_size(members / stride);
      const double near = std::clamp<double>(members / hosts_ / stride, 1, size);  // with this member
      const double gigabytes = 1e-9 * piece * members / stride / size;             // for each teammate
      seconds.busy += gigabytes * ((near - 1) / machine_.within_host.gb_per_second +
                                   (size - near) / machine_.between_hosts.gb_per_second);
      seconds.latency += passes * 1e-6 * (near < size ? machine_.between_hosts : machine_.within_host).latency_us;
    }
    return seconds;
  }

  // NCCL's ring leaves each host once, and there it has the network shares of all its members on that host. An
  // all-reduce takes a tree if that is faster.
  Seconds in_ring(const Collective& collective) const {
    const auto members = static_cast<double>(ranks_.size());
    const double near = machine_.within_host.latency_us * 1e-6;
    const double far = machine_.between_hosts.latency_us * 1e-6;
    double rate = machine_.within_host.gb_per_second;
    if (hosts_ > 1) rate = std::min(rate, machine_.between_hosts.gb_per_second * members / hosts_);
    const double whole = static_cast<double>(collective.data.bytes()) / (rate * 1e9);
    const Seconds ring{whole * (members - 1) / members, (members - hosts_) * near + (hosts_ - 1) * far};
    if (collective.kind != Collective::Kind::all_reduce) return ring;
    const Seconds tree{whole, std::log2(members / hosts_) * near + std::log2(hosts_) * far};
    const Seconds& faster = tree.all() < ring.all() ? tree : ring;
    return {2 * faster.busy, 2 * faster.latency};
  }

  // Within a host, a CPU moves data with the cores that would compute. Between hosts, MPI fills one transfer's latency
  // with the next, while NCCL's share a stream.
  int send(const Seconds& seconds, bool crosses_hosts) {
    ++simulator_.calls_;
    ++simulator_.spent_.messages;
    const bool on_cpu = machine_.device == Device::cpu;
    if (on_cpu && !crosses_hosts) {
      stall(seconds.all());
      return kArrived;
    }
    const double start = std::max(simulator_.link_free_, simulator_.now_);
    simulator_.link_free_ = start + (on_cpu ? seconds.busy : seconds.all());
    arrivals_.push_back(start + seconds.all());
    return static_cast<int>(arrivals_.size()) - 1;
  }

  void stall(double seconds) {
    if (seconds <= 0) return;
    simulator_.now_ += seconds;
    simulator_.spent_.traffic[axes_] += seconds;
  }

  SimulatedBackend& simulator_;
  const Machine& machine_;
  std::vector<int> ranks_;
  Index host_;
  Axes axes_;
  double hosts_ = 1;
  Listener before_exchange_;
  std::vector<double> arrivals_;  // by ticket
};

Connect SimulatedBackend::connector(const Place& place, const Listener& before_exchange) {
  return [this, place, before_exchange](const std::vector<int>& ranks) {
    return std::make_unique<SimulatedTransport>(*this, place, ranks, before_exchange);
  };
}

// The addresses are never read. Each weight has its own, by which the CPU's packed copies are counted. An unbounded
// arena holds no weight, and is not given room, so that the addresses do not run out.
Buffer SimulatedBackend::allocate(Index bytes) {
  auto* address = reinterpret_cast<std::byte*>(next_address_);  // NOLINT(performance-no-int-to-ptr): never read
  if (bytes < kPlenty) next_address_ += round_up(bytes, kAlignment);
  return {address, [](void*) {}};
}

void SimulatedBackend::run(const Op& op) {
  ++calls_;
  const Work work = work_of(op);
  if (work.bytes == 0) return;
  const Detour detour = machine_.device == Device::cuda ? gpu_detour(op) : Detour{};
  const double matmuls = work.flops > 0 ? matmul_seconds(op, work.flops, detour.batched_attention) : 0;
  const double passes = (bytes_outside_rate(op, work) + detour.bytes) / (machine_.memory_gb_per_second * 1e9) +
                        random_draws(op, work.flops) / (machine_.dropout_giga_per_second * 1e9);
  const double overhead = (1 + detour.launches) * machine_.operation_us * 1e-6;
  spent_.flops += work.flops;
  spent_.matmuls += matmuls;
  spent_.passes += passes;
  spent_.overheads += overhead;
  now_ += matmuls + passes + overhead;
}

double SimulatedBackend::matmul_seconds(const Op& op, double flops, bool batched_attention) {
  if (const auto* matmul = std::get_if<MatMul>(&op)) {
    const Tensor& a = matmul->a;
    if (machine_.device == Device::cpu) matmul_memory_.add(*matmul);
    const Precision precision = a.dtype == operand_type(precision_) ? precision_ : Precision::fp32;
    return flops / machine_.matmul_flops(precision, a.rows, a.cols, matmul->out.cols);
  }
  if (const auto* grouped = std::get_if<GroupedMatMul>(&op)) {
    const bool is_plain = machine_.device == Device::cuda && cuda::why_no_grouped_kernel(*grouped) != nullptr;
    const Index rows = ceil_div(grouped->routing.expected_rows, grouped->routing.experts.size());
    return flops /
           machine_.matmul_flops(is_plain ? Precision::fp32 : precision_, rows, grouped->a.cols, grouped->out.cols);
  }
  if (const auto* convolution = std::get_if<Convolve>(&op)) {
    const Precision precision = convolves(operand_type(precision_)) ? precision_ : Precision::fp32;
    return flops / machine_.matmul_flops(precision, convolution->y.rows, convolution->w.rows, convolution->w.cols);
  }
  const double fused = flops / (machine_.at(precision_).attention_gflops * 1e9);
  if (!batched_attention) return fused;
  const AttentionShape& shape = attention_of(op)->shape;
  return std::max(fused, flops / machine_.matmul_flops(precision_, shape.group * shape.queries.size(), shape.head_dim,
                                                       shape.keys.size()));
}

void SimulatedBackend::reset() {
  now_ = link_free_ = 0;
  spent_ = {};
}

}  // namespace vit
