#include "lib/plan/step_cost.hpp"

#include <cmath>
#include <numeric>
#include <set>

#include "lib/pipeline/timeline.hpp"

namespace vit {
namespace {

constexpr ArenaSizes kArenas{kPlenty, kPlenty, kPlenty, kPlenty};

// Whether a checkpoint is written before the run ends. The planner reads no data, so it assumes that an epoch is at
// least as long as the generated set's.
bool saves_while_running(const Config& config) {
  std::optional<Index> steps = config.train.steps;
  if (const std::optional<Index>& most = config.train.max_steps) steps = std::min(*most, steps.value_or(*most));
  return config.checkpoint.keep > 0 && (!steps || *steps * config.train.batch_size > kGeneratedSamples ||
                                        config.checkpoint.every_steps.value_or(*steps) < *steps);
}

// Replicas share the writing of a checkpoint, and each buffers its part. The export holds one shard twice: as it is
// stored, and as the file has it.
Index saving_bytes(const Config& config, Worker& worker) {
  const Context& context = worker.context();
  Index share = 0;
  Index largest = 0;
  for (const Parameter& parameter : context.parameters.all()) {
    if (parameter.spec.is_copy) continue;
    const Index slots = std::ssize(Optimizer::slot_names(config.optimizer, config.train, parameter.spec.training));
    share += slots * parameter.value.bytes() / context.place.mesh().size(parameter.spec.replicated());
    largest = std::max(largest, parameter.value.bytes());
  }
  const Index buffer = std::min(share, config.checkpoint.buffer_mib << 20U);
  return (saves_while_running(config) ? buffer : 0) + 2 * largest;
}

struct StageCost {
  StepCost cost;              // as if the stage never waited for another
  std::vector<double> marks;  // when each step of its schedule starts, and when its gradients have been reduced
};

StageCost stage_cost(const Job& job, const Machine& machine, int stage) {
  const Config& config = job.config;
  const Place place(job.mesh, job.mesh.first_rank_of_stage(stage));
  SimulatedBackend simulator(machine, config.precision);
  std::vector<double> marks;
  const auto mark = [&] { marks.push_back(simulator.now()); };
  const auto on_exchange = [&](const Axes& axes) {
    if (axes == Axes{Axis::pp}) mark();
  };
  Worker worker(job, place.rank(), simulator, simulator.connector(place, on_exchange), kArenas);
  // Weights are gathered ahead from the second step on.
  for (int steps = worker.context().gatherer.active() ? 2 : 1; steps > 0; --steps) {
    simulator.reset();
    marks.clear();
    worker.step({.size = config.train.batch_size}, 1, 0, mark);
  }
  // Stages that share a tied weight exchange its gradient after their schedule. That time counts towards its last step.
  if (job.pipeline.stages > 1) marks.erase(marks.begin() + std::ssize(job.training[stage].steps), marks.end() - 1);
  StepCost cost{.seconds = simulator.now(),
                .spent = simulator.spent(),
                .footprint = worker.footprint(),
                .calls = simulator.calls()};
  if (machine.device == Device::cpu) cost.other_bytes = simulator.matmul_workspace() + saving_bytes(config, worker);
  return {cost, marks};
}

// Finds one rank for each way in which shards come out uneven, without visiting them all. Shards never grow along an
// axis, so if two opposite corners of a box of the mesh are alike, so is all between them. That does not hold along
// axes that carry messages, whose sizes depend on where a shard lies. A model of two blocks shows every
// kind of shard.
class UnevenRanks {
 public:
  using Point = std::array<int, kAxisCount>;

  UnevenRanks(const Job& job, const Machine& machine, Index& budget)
      : short_(*job.model, shorten(job.config), job.mesh.ranks() / job.pipeline.stages),
        machine_(machine),
        budget_(budget) {
    short_.slices = job.slices;
    kind_at({});
    const Mesh& mesh = short_.mesh;
    for (const int rank : Place(mesh, 0).members(messaging_)) {
      if (budget_ < 0) return;
      Point first{};
      Point last{};
      // Along `dp`, the first rank has the most samples, and an all-reduce costs all members the same.
      for (const Axis axis : stage_axes() - Axes{Axis::dp}) {
        const auto i = static_cast<std::size_t>(axis);
        first.at(i) = Place(mesh, rank).coordinate(axis);
        last.at(i) = (Axes{axis} - messaging_).empty() ? first.at(i) : mesh.size(axis) - 1;
      }
      explore(first, last);
    }
  }

  static int rank_at(const Mesh& mesh, const Point& point) {
    int rank = 0;
    for (const Axis axis : all_axes()) rank += point.at(static_cast<std::size_t>(axis)) * mesh.stride(axis);
    return rank;
  }

  std::vector<Point> examples;

 private:
  static Config shorten(Config config) {
    config.model.num_hidden_layers = std::min<Index>(2, config.model.num_hidden_layers);
    config.parallel.pp_size = config.parallel.virtual_pp_size = 1;
    return config;
  }

  std::size_t kind_at(const Point& point) {
    if (const auto known = seen_.find(point); known != seen_.end()) return known->second;
    const Place place(short_.mesh, rank_at(short_.mesh, point));
    SimulatedBackend simulator(machine_, short_.config.precision);
    const auto note = [&](const Axes& axes) { messaging_ = messaging_ + (axes - messaging_); };
    Worker worker(short_, place.rank(), simulator, simulator.connector(place, note), kArenas);
    worker.step({.size = short_.config.train.batch_size}, 1, 0);
    budget_ -= 4 * kBlockSetUp + simulator.calls();
    const Footprint bytes = worker.footprint();
    const auto [kind, is_new] = kinds_.try_emplace(
        {simulator.spent().flops, simulator.spent().passes, bytes.memory(), bytes.sent}, kinds_.size());
    if (is_new) examples.push_back(point);
    return seen_[point] = kind->second;
  }

  void explore(const Point& first, const Point& last) {
    if (budget_ < 0 || kind_at(first) == kind_at(last)) return;
    // Walks from one corner to the other, and halves the box along the first axis that makes a difference.
    std::size_t axis = 0;
    for (Point corner = first;; ++axis) {
      corner.at(axis) = last.at(axis);
      if (kind_at(corner) != kind_at(first)) break;
    }
    Point low = last;
    Point high = first;
    low.at(axis) = std::midpoint(first.at(axis), last.at(axis));
    high.at(axis) = low.at(axis) + 1;
    explore(first, low);
    explore(high, last);
  }

  Job short_;
  const Machine& machine_;
  Index& budget_;
  Axes messaging_;
  std::map<Point, std::size_t> seen_;
  std::map<std::tuple<double, double, Index, std::map<Axes, Index>>, std::size_t> kinds_;
};

}  // namespace

StepCost step_cost(const Job& unplaced, const Machine& machine) {
  const Job job = unplaced.placed(placement_on(machine, unplaced.mesh.ranks()));
  std::vector<StageCost> stages;
  StepCost whole;
  double busy = 0;
  double update = 0;  // the optimizer's step, which starts on all stages together since it needs the gradient's norm
  for (int stage = 0; stage < job.pipeline.stages; ++stage) {
    const auto& [own, marks] = stages.emplace_back(stage_cost(job, machine, stage));
    update = std::max(update, own.seconds - marks.back());
    whole.calls += own.calls;
    if (own.seconds > busy) std::tie(busy, whole.spent) = std::tie(own.seconds, own.spent);
    if (own.peak_bytes() > whole.peak_bytes())
      std::tie(whole.footprint, whole.other_bytes) = std::tie(own.footprint, own.other_bytes);
  }
  whole.seconds = busy;
  if (stages.size() == 1) return whole;

  // The schedule is played in whole ticks, which are short enough for rounding not to matter.
  const double tick = busy * 1e-12;
  const Index ticks = play(job.training, [&](int stage, std::size_t step, Index start) {
    const std::vector<double>& marks = stages[stage].marks;
    return start + std::llround((marks.at(step + 1) - (step > 0 ? marks[step] : 0)) / tick);
  });
  whole.seconds = std::max(busy, static_cast<double>(ticks) * tick + update);
  whole.idle = whole.seconds - busy;
  return whole;
}

// The rank with the largest shards need not be the busiest: in a reduce-scatter, one with a small piece sends more.
StepCost over_all_ranks(StepCost cost, const Job& unplaced, const Machine& machine, Index& budget) {
  const Job job = unplaced.placed(placement_on(machine, unplaced.mesh.ranks()));
  const UnevenRanks uneven(job, machine, budget);
  const Index effort = (cost.calls + kBlockSetUp * job.config.model.num_hidden_layers) / job.pipeline.stages;
  std::set<std::vector<Index>> seen;  // inner stages with equally long chunks send the same
  for (int stage = 0; stage < job.pipeline.stages; ++stage) {
    const int first = job.mesh.first_rank_of_stage(stage);
    std::vector<Index> lengths;
    for (const std::vector<LayerSpec>& layers : job.chunks_of(stage)) lengths.push_back(std::ssize(layers));
    if (stage > 0 && stage + 1 < job.pipeline.stages && !seen.insert(lengths).second) continue;
    for (const UnevenRanks::Point& point : uneven.examples) {
      const Footprint footprint = dry_run(job, first + UnevenRanks::rank_at(job.mesh, point));
      cost.sent = std::max(cost.sent, footprint.all_sent());
      if (footprint.memory() > cost.footprint.memory()) cost.footprint = footprint;
      budget -= effort;
      if (budget < 0) break;
    }
  }
  cost.all_ranks = budget >= 0;
  return cost;
}

}  // namespace vit
