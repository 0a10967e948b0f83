#include "lib/plan/price.hpp"

#include <cmath>
#include <numeric>
#include <set>

#include "lib/pipeline/timeline.hpp"

namespace vit {
namespace {

constexpr ArenaSizes kArenas{kPlenty, kPlenty, kPlenty, kPlenty};

// The planner reads no data, so it takes an epoch to be at least as long as the generated set's.
bool saves_while_running(const Config& config) {
  const std::optional<Index>& steps = config.train.max_steps;
  return config.checkpoint.keep > 0 && (!steps || *steps * config.train.batch_size > kGeneratedImages ||
                                        config.checkpoint.every_steps.value_or(*steps) < *steps);
}

// Replicas share the writing of a checkpoint. The export holds a shard as it is stored, and as the file has it.
Index saving_bytes(const Config& config, Worker& worker) {
  const Context& context = worker.context();
  Index share = 0;
  Index largest = 0;
  for (const Parameter& parameter : context.parameters.all()) {
    share += parameter.value.bytes() / context.place.mesh().size(parameter.spec.replicated());
    largest = std::max(largest, parameter.value.bytes());
  }
  const Index buffer = std::min(share * std::ssize(worker.optimizer().slots()), config.checkpoint.buffer_mib << 20U);
  return (saves_while_running(config) ? buffer : 0) + 2 * largest;
}

struct StagePrice {
  Price price;                // as if the stage never waited for another
  std::vector<double> marks;  // when each step of its schedule starts, and when its gradients are summed
};

StagePrice price_stage(const Job& job, const Machine& machine, int stage) {
  const Config& config = job.config;
  const Place place(job.mesh, job.mesh.first_rank_of_stage(stage));
  Clock clock(machine, config.precision);
  std::vector<double> marks;
  const auto mark = [&] { marks.push_back(clock.now()); };
  const auto on_exchange = [&](const Axes& axes) {
    if (axes == Axes{Axis::pp}) mark();
  };
  Worker worker(job, place.rank(), clock, clock.connector(place, on_exchange), kArenas);
  // Weights are gathered ahead from the second step on.
  for (int steps = worker.context().gatherer.active() ? 2 : 1; steps > 0; --steps) {
    clock.reset();
    marks.clear();
    worker.step({.size = config.train.batch_size}, 1, 0, mark);
  }
  Price price{.seconds = clock.now(), .spent = clock.spent(), .footprint = worker.footprint(), .calls = clock.calls()};
  if (machine.device == Device::cpu)
    price.other_bytes =
        clock.product_workspace(job.pipeline.microbatches, config.parallel.recompute) + saving_bytes(config, worker);
  return {price, marks};
}

// Finds one rank for each way in which shards come out uneven, without visiting them all. Shards never grow along an
// axis, so if two opposite corners of a box of the mesh are alike, so is all between them. That does not hold along
// axes that carry messages, whose sizes depend on where a shard lies. Two blocks show every shard.
class Kinds {
 public:
  using Point = std::array<int, kAxisCount>;

  Kinds(const Job& job, const Machine& machine, Index& budget)
      : short_(shorten(job.config), job.mesh.ranks() / job.pipeline.stages), machine_(machine), budget_(budget) {
    short_.slices = job.slices;
    kind_at({});
    const Mesh& mesh = short_.mesh;
    for (const int rank : Place(mesh, 0).members(messaging_)) {
      if (budget_ < 0) return;
      Point first{};
      Point last{};
      // The first of `dp` has the most samples, and its sums cost all members the same.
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
    Clock clock(machine_, short_.config.precision);
    const auto note = [&](const Axes& axes) { messaging_ = messaging_ + (axes - messaging_); };
    Worker worker(short_, place.rank(), clock, clock.connector(place, note), kArenas);
    worker.step({.size = short_.config.train.batch_size}, 1, 0);
    budget_ -= 4 * kSetUp + clock.calls();
    const Footprint bytes = worker.footprint();
    const auto [kind, is_new] =
        kinds_.try_emplace({clock.spent().flops, clock.spent().passes, bytes.memory(), bytes.sent}, kinds_.size());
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

Price price(const Job& unplaced, const Machine& machine) {
  const Job job = unplaced.placed(placement_on(machine, unplaced.mesh.ranks()));
  std::vector<StagePrice> stages;
  Price whole;
  double busy = 0;
  double update = 0;  // starts on all stages together, since it needs the gradient's norm
  for (int stage = 0; stage < job.pipeline.stages; ++stage) {
    const auto& [own, marks] = stages.emplace_back(price_stage(job, machine, stage));
    update = std::max(update, own.seconds - marks.back());
    whole.calls += own.calls;
    if (own.seconds > busy) std::tie(busy, whole.spent) = std::tie(own.seconds, own.spent);
    if (own.peak_bytes() > whole.peak_bytes())
      std::tie(whole.footprint, whole.other_bytes) = std::tie(own.footprint, own.other_bytes);
  }
  whole.seconds = busy;
  if (stages.size() == 1) return whole;

  const double tick = busy * 1e-12;
  const Index ticks = play(job.training, [&](int stage, std::size_t step, Index start) {
    const std::vector<double>& marks = stages[stage].marks;
    return start + std::llround((marks.at(step + 1) - (step > 0 ? marks[step] : 0)) / tick);
  });
  whole.seconds = std::max(busy, static_cast<double>(ticks) * tick + update);
  whole.idle = whole.seconds - busy;
  return whole;
}

// The rank with the largest shards need not be the busiest: one with a small share of a sum sends more of it.
Price over_all_ranks(Price price, const Job& unplaced, const Machine& machine, Index& budget) {
  const Job job = unplaced.placed(placement_on(machine, unplaced.mesh.ranks()));
  const Kinds kinds(job, machine, budget);
  const Index effort = (price.calls + kSetUp * job.config.model.num_hidden_layers) / job.pipeline.stages;
  std::set<std::vector<Index>> seen;  // inner stages with equally long chunks send the same
  for (int stage = 0; stage < job.pipeline.stages; ++stage) {
    const int first = job.mesh.first_rank_of_stage(stage);
    std::vector<Index> lengths;
    for (const Range& layers : chunk_layers(job.config, Place(job.mesh, first))) lengths.push_back(layers.size());
    if (stage > 0 && stage + 1 < job.pipeline.stages && !seen.insert(lengths).second) continue;
    for (const Kinds::Point& point : kinds.examples) {
      const Footprint footprint = rehearse(job, first + Kinds::rank_at(job.mesh, point));
      price.sent = std::max(price.sent, footprint.all_sent());
      if (footprint.memory() > price.footprint.memory()) price.footprint = footprint;
      budget -= effort;
      if (budget < 0) break;
    }
  }
  price.all_ranks = budget >= 0;
  return price;
}

}  // namespace vit
