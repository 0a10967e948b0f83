// A backend and transports that do nothing but advance a clock. The trainer's own code runs on them, and so predicts
// its time on any machine.
//
// The clock is that of one rank. It assumes that the other members of a group reach each collective at the same moment.
#pragma once

#include <functional>
#include <map>

#include "kernels/backend.hpp"
#include "kernels/cpu/matmul_memory.hpp"
#include "lib/comm/groups.hpp"
#include "lib/mesh/topology.hpp"
#include "lib/plan/machine.hpp"

namespace vit {

inline Placement placement_on(const Machine& machine, int ranks) {
  if (machine.device == Device::cuda) return {.on_gpus = true};
  return {.hosts = fill_hosts(ranks, static_cast<int>(machine.ranks_per_host))};
}

// Where a rank's time went, in seconds, and what it did in that time.
struct Spent {
  double matmuls = 0;              // with attention and convolutions
  double passes = 0;               // operations that memory bandwidth bounds
  double overheads = 0;            // the fixed cost of each operation
  std::map<Axes, double> traffic;  // what computing does not hide, by group
  double flops = 0;
  Index messages = 0;  // collectives and exchanges

  double computing() const { return matmuls + passes + overheads; }
  double all_traffic() const;
};

class SimulatedBackend final : public Backend {
 public:
  SimulatedBackend(const Machine& machine, Precision precision)
      : machine_(machine), precision_(precision), matmul_memory_(machine.cpu.matmul_policy()) {}

  std::string description() const override { return machine_.description; }
  bool accelerates(Precision /*precision*/) const override { return true; }
  bool convolves(DType operands) const override { return operands == DType::f32 || machine_.device == Device::cuda; }
  Buffer allocate(Index bytes) override;
  void run(const Op& op) override;

  // `before_exchange` is called before each exchange of messages, even an empty one, with the axes of its group.
  using Listener = std::function<void(const Axes&)>;
  Connect connector(const Place& place, const Listener& before_exchange = {});

  double now() const { return now_; }
  const Spent& spent() const { return spent_; }
  Index calls() const { return calls_; }  // a measure of the planner's own effort

  // The memory that the CPU backend would keep after the matmuls so far.
  Index matmul_workspace() const { return matmul_memory_.bytes(); }

  // Sets the clock back to zero. No traffic may be under way.
  void reset();

  // Advances the clock until all traffic has arrived.
  void drain() { now_ = std::max(now_, link_free_); }

 private:
  class SimulatedTransport;

  double matmul_seconds(const Op& op, double flops, bool batched_attention);

  const Machine& machine_;
  Precision precision_;
  double now_ = 0;
  double link_free_ = 0;  // when the last transfer ends, since a rank's transfers go one after another
  Spent spent_;
  Index calls_ = 0;
  std::uintptr_t next_address_ = kAlignment;
  cpu::MatMulMemory matmul_memory_;
};

}  // namespace vit
