#include "lib/engine/verify.hpp"

#include <fmt/format.h>

#include <cmath>
#include <map>

#include "lib/base/error.hpp"
#include "lib/base/table.hpp"
#include "lib/base/units.hpp"
#include "lib/optim/learning_rate.hpp"

namespace vit {
namespace {

constexpr Index kSteps = 3;

// A model that fits its batch has a loss and a gradient of nearly 0, which are mostly rounding. Differences are
// measured against these sizes then.
constexpr double kLeastLoss = 1e-2;
constexpr double kLeastNorm = 1e-3;

// Sums in another order differ by many roundings of f32, and that can tip the rounding of a 16-bit operand.
double tolerance_of(Precision precision) {
  const double operand = precision == Precision::fp32 ? 0 : precision == Precision::bf16 ? 0x1p-8 : 0x1p-11;
  return std::max(2048 * 0x1p-24, 16 * operand);
}

// One microbatch, unless its activations would be a burden.
Job one_rank_job(const Job& job) {
  constexpr Index kMostActivations = Index{1} << 30U;
  Config config = job.config;
  config.parallel = {};
  config.optimizer = {.name = OptimizerKind::sgd};  // which has no state; the weights come from the layout
  config.train.weight_average.reset();
  while (config.parallel.num_microbatches < config.train.batch_size &&
         dry_run(Job(*job.model, config, 1), 0).activations > kMostActivations) {
    config.parallel.num_microbatches *= 2;
  }
  return {*job.model, config, 1};
}

using Shards = std::vector<std::vector<float>>;  // one for each parameter of a rank

Shards download(Worker& worker, Tensor Parameter::*tensor, float scale = 1) {
  Shards shards;
  const Parameters& parameters = worker.context().parameters;
  for (const Parameter& parameter : parameters.all()) {
    const Tensor& own = parameter.*tensor;  // a frozen parameter's gradient counts as zero
    shards.push_back(own.given() ? parameters.download(own) : std::vector<float>(parameter.value.size()));
    for (float& value : shards.back()) value /= scale;
  }
  return shards;
}

// Returns the step's totals, and its gradients in `grads`.
Totals take_step(Worker& worker, const Batch& batch, Index step, double lr, Shards& grads) {
  return worker.step(batch, step, lr, [&] { grads = download(worker, &Parameter::grad, worker.loss_scale().value()); });
}

// Rank 0's side: the whole model, and the differences so far.
class GradientComparison {
 public:
  GradientComparison(const Job& job, const World& world, Launch& launch)
      : job_(job),
        world_(world),
        alone_(one_rank_job(job)),
        worker_(alone_, 0, launch.backend(), {}, dry_run(alone_, 0).arenas),
        loader_(worker_.loader(launch.data().batches(alone_.config, Phase::training, 1), Phase::training)),
        verdict_{.tolerance = tolerance_of(job.config.precision)} {
    for (const Parameter& parameter : parameters().all()) {
      positions_[parameter.spec.name] = verdict_.differences.size();
      verdict_.differences.push_back({parameter.spec.name});
    }
    verdict_.differences.insert(verdict_.differences.end(), {{"loss"}, {"gradient norm"}});
  }

  const Verdict& verdict() const { return verdict_; }

  void adopt_weights(const Shards& own) {
    Shards whole = download(worker_, &Parameter::value);
    receive(own, [&](std::size_t tensor, int replica, Index element, float value) {
      if (replica == 0) whole[tensor][element] = value;
      const std::string& name = verdict_.differences[tensor].name;
      auto& drifted = verdict_.drifted;
      if (whole[tensor][element] != value && std::find(drifted.begin(), drifted.end(), name) == drifted.end())
        drifted.push_back(name);
    });
    for (std::size_t i = 0; i < whole.size(); ++i) parameters().set(parameters().all()[i], whole[i]);
    parameters().refresh_compute_weights();
  }

  void compare(Index step, const Totals& totals, const Shards& own) {
    Shards wanted;
    const Totals alone = take_step(worker_, loader_.get(step - 1), step, 0, wanted);
    std::vector<std::vector<double>> squared_errors(wanted.size(), std::vector<double>(world_.size()));  // by replica
    receive(own, [&](std::size_t tensor, int replica, Index element, float value) {
      const double error = double{value} - wanted[tensor][element];
      squared_errors[tensor][replica] += error * error;
    });

    const double norm = std::max(std::sqrt(alone.grad_squares), kLeastNorm);
    double elements = 0;
    for (const auto& tensor : wanted) elements += static_cast<double>(tensor.size());
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      double squares = 0;
      for (const float value : wanted[i]) squares += double{value} * value;
      // A gradient that is nearly zero is mostly rounding, so it is measured against a thousandth of a typical one.
      const double floor = 1e-6 * norm * norm / elements * static_cast<double>(wanted[i].size());
      for (const double squared_error : squared_errors[i])
        note(i, std::sqrt(squared_error), std::sqrt(std::max(squares, floor)));
    }
    note(wanted.size(), totals.loss - alone.loss, std::max(alone.loss, kLeastLoss * alone.targets));
    note(wanted.size() + 1, std::sqrt(totals.grad_squares) - std::sqrt(alone.grad_squares), norm);
  }

 private:
  Parameters& parameters() { return worker_.context().parameters; }

  void note(std::size_t position, double difference, double size) {
    const double error = difference == 0 ? 0 : std::abs(difference / size);
    double& worst = verdict_.differences[position].error;
    worst = std::isnan(error) ? std::numeric_limits<double>::infinity() : std::max(worst, error);
  }

  // Calls visit(tensor, replica, element of the whole tensor, value) on every rank's shards. Replica 0 of a shard is on
  // the lowest of its ranks, so it comes first.
  template <class Visit>
  void receive(const Shards& own, const Visit& visit) {
    const auto stages = job_.parameters();
    for (int rank = 0; rank < world_.size(); ++rank) {
      const Place place(job_.mesh, rank);
      const std::vector<ParameterSpec>& specs = stages[place.coordinate(Axis::pp)];
      for (std::size_t i = 0; i < specs.size(); ++i) {
        const Range rows = place.shard(specs[i].rows);
        const Range cols = place.shard(specs[i].cols);
        std::vector<float> shard = rank == 0 ? own[i] : std::vector<float>(rows.size() * cols.size());
        if (rank != 0) world_.receive(rank, shard);
        const std::size_t tensor = positions_.at(specs[i].name);
        const Axes replicated = specs[i].replicated();
        const int replica = place.index(replicated) + (specs[i].is_copy ? job_.mesh.size(replicated) : 0);
        auto value = shard.begin();
        for (Index row = rows.begin; row < rows.end; ++row) {
          for (Index col = cols.begin; col < cols.end; ++col)
            visit(tensor, replica, row * specs[i].cols.size() + col, *value++);
        }
      }
    }
  }

  const Job& job_;
  const World& world_;
  Job alone_;
  Worker worker_;
  Loader loader_;
  std::map<std::string, std::size_t> positions_;
  Verdict verdict_;
};

}  // namespace

const Verdict::Difference& Verdict::worst() const {
  return *std::max_element(differences.begin(), differences.end(),
                           [](const auto& a, const auto& b) { return a.error < b.error; });
}

Verdict compare_with_one_rank(const Job& job, const World& world, Launch& launch, Index steps) {
  Worker& worker = launch.worker();
  Loader loader = launch.loader(Phase::training);
  std::optional<GradientComparison> comparison;
  if (world.rank() == 0) comparison.emplace(job, world, launch);
  const auto send = [&](const Shards& shards) {
    for (const auto& shard : shards) world.send(0, shard);
  };
  for (Index step = 1; step <= steps; ++step) {
    const Shards weights = download(worker, &Parameter::value);
    comparison ? comparison->adopt_weights(weights) : send(weights);
    Shards grads;
    const Totals totals = take_step(worker, loader.get(step - 1), step,
                                    learning_rate(job.config, loader.batches_per_epoch(), step), grads);
    require_finite(totals, "loss", step, job);
    comparison ? comparison->compare(step, totals, grads) : send(grads);
  }
  return comparison ? comparison->verdict() : Verdict{};
}

void verify(const Job& job, const World& world, const Connect& connect) {
  const Footprint alone = world.rank() == 0 ? dry_run(one_rank_job(job), 0) : Footprint{};
  Launch launch(job, world, connect, alone.memory() + alone.gradients);
  launch.introduce();
  Verdict verdict;
  World::guard([&] { verdict = compare_with_one_rank(job, world, launch, kSteps); });
  world.run_or_fail_on_all_ranks([&] {
    if (world.rank() != 0) return;
    Table table({"gradient", "worst relative difference from one rank"});
    for (const auto& [name, error] : verdict.differences)
      table.add({name, fmt::format("{:.1e}{}", error, error > verdict.tolerance ? "  FAILED" : "")});
    launch.console().say("\n" + table.text());
    const std::string worst = fmt::format(
        "the worst difference over {} is {:.1e}, in {}; the tolerance in {} is {:.1e}", counted(kSteps, "step"),
        verdict.worst().error, verdict.worst().name, job.config.show("precision"), verdict.tolerance);
    if (verdict.passed()) return launch.console().say("this layout computes what one rank computes: " + worst);
    throw RunError("this layout does not compute what one rank computes: " + worst +
                   (verdict.drifted.empty() ? "" : ", and the replicas of " + verdict.drifted.front() + " differ"));
  });
}

}  // namespace vit
