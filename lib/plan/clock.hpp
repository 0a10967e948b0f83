// A backend and transports that do nothing but advance a clock, so that real code prices itself on any machine.
//
// The clock is one rank's. It takes the other members of a group to reach each collective at the same moment.
#pragma once

#include <functional>
#include <map>

#include "kernels/backend.hpp"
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
  double products = 0;  // attention's too
  double passes = 0;    // over memory
  double overheads = 0;
  std::map<Axes, double> traffic;  // what computing does not hide, by group
  double flops = 0;
  Index messages = 0;  // collectives and exchanges

  double computing() const { return products + passes + overheads; }
  double all_traffic() const;
};

class Clock final : public Backend {
 public:
  Clock(const Machine& machine, Precision precision) : machine_(machine), precision_(precision) {}

  std::string description() const override { return machine_.description; }
  bool accelerates(Precision /*precision*/) const override { return true; }
  Buffer allocate(Index bytes) override { return DryBackend().allocate(bytes); }
  void run(const Op& op) override;

  // `before_exchange` hears of each exchange of messages, even an empty one, and gets the axes of its group.
  using Listener = std::function<void(const Axes&)>;
  Connect connector(const Place& place, const Listener& before_exchange = {});

  double now() const { return now_; }
  const Spent& spent() const { return spent_; }
  Index calls() const { return calls_; }  // a measure of the planner's own effort

  // What the CPU backend would keep for the products so far, in a step of this many microbatches.
  Index product_workspace(int microbatches, bool recompute) const;

  // Starts again from zero. No traffic may be under way.
  void reset();

  // Lets traffic under way arrive.
  void drain() { now_ = std::max(now_, link_free_); }

 private:
  class PricedTransport;

  double product_seconds(const Op& op, double flops);

  const Machine& machine_;
  Precision precision_;
  double now_ = 0;
  double link_free_ = 0;  // a rank's transfers go one after another
  Spent spent_;
  Index calls_ = 0;
  Index weight_bytes_ = 0;          // that products have read
  std::array<Index, 3> largest_{};  // elements of a product's operands, and of a result that is not f32
};

}  // namespace vit
