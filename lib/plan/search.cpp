#include "lib/plan/search.hpp"

#include <cmath>
#include <deque>
#include <utility>

#include "lib/models/registry.hpp"
#include "lib/plan/block_estimate.hpp"

namespace vit {
namespace {

// The effort for each half of the search, in operations on a SimulatedBackend. A core runs several million a second.
constexpr Index kEstimateBudget = 5'000'000;
constexpr Index kDryRunBudget = 5'000'000;
constexpr Index kFirstFitBudget = kEstimateBudget / 8;  // `plan` may run ten such searches, for ever more ranks

// An estimate of memory is rough, since it sees only one block. These are shares of a rank's memory.
constexpr double kMayFit = 1.05;     // an option that is estimated above this is not worth a dry run
constexpr double kLikelyFits = 0.9;  // below this, more microbatches are not tried just to save memory
constexpr double kSurelyFits = 0.8;  // below this, an option needs no leaner one to fall back on

// These compare one option's memory with another's.
constexpr double kClearlyLeaner = 0.9;  // so that it may fit where the other has not
constexpr double kLeaner = 0.99;        // so that it is worth naming as the leanest in place of the other

// A mesh that does not fit may have a neighbour that does, so it stays in the search with a worse score. The factor
// puts it behind meshes that fit and are about as fast, and the power makes it fall back quickly as the excess grows.
constexpr double kOverflowFactor = 1.2;
constexpr double kOverflowPower = 3;

// When this many of a queue's options have not fitted, its estimates must be leaving out some memory.
constexpr int kMostMisses = 4;

constexpr std::size_t kListed = 10;  // the fastest layouts, after which only new kinds are listed
constexpr double kNever = std::numeric_limits<double>::infinity();

struct Option {
  MeshChoice choice;
  Tuning tuning;
  Estimate estimate;
};

// Options of one kind and schedule, best estimate first. Estimates err alike for those.
struct Queue {
  std::deque<Option> options;
  double correction = 0;  // a dry run's seconds over the estimate's, or 0 until an option has fitted
  int misses = 0;

  // Every queue gets to show one layout that fits, so one that has not yet may go beyond the budget.
  Index budget() const { return correction > 0 ? kDryRunBudget : 2 * kDryRunBudget; }

  void note_miss(const Option& missed) {
    if (++misses % kMostMisses != 0) return;
    std::erase_if(options,
                  [&](const Option& other) { return other.estimate.bytes > kClearlyLeaner * missed.estimate.bytes; });
  }
};

class Search {
 public:
  Search(const Config& config, int ranks, const LayoutKeys& fixed, const Machine& machine)
      : space_(config, ranks, fixed), model_(config), ranks_(ranks), machine_(machine.for_job(ranks)) {}

  // The kinds take turns to try the neighbours of their best mesh. A small space is thus searched in full.
  void explore(Index budget) {
    for (const MeshChoice& choice : space_.seeds()) visit(choice);
    for (Index before = -1; effort_ < budget && std::exchange(before, effort_) < effort_;) {
      for (auto& [kind, frontier] : frontiers_) {
        if (frontier.empty()) continue;
        ++effort_;
        for (const MeshChoice& choice : space_.neighbours(frontier.extract(frontier.begin()).value().second))
          visit(choice);
      }
    }
  }

  // Dry-runs the first option of each queue, and then the options that look best once their queue's estimates are
  // corrected by what its last dry run showed.
  Found finish(Goal goal) {
    std::ranges::stable_sort(options_, {}, [&](const Option& option) { return score(option.estimate); });
    std::map<std::pair<MeshChoice::Kind, PipelineKind>, Queue> queues;
    for (const Option& option : options_) {
      if (option.estimate.bytes < kMayFit * memory())
        queues[{option.choice.kind(), option.tuning.schedule}].options.push_back(option);
    }
    const auto urgency = [&](const Queue& queue) {
      const double own = score(queue.options.front().estimate);
      return std::pair(queue.correction * own, own);
    };
    std::map<MeshChoice, Candidate> best;
    for (effort_ = 0; !queues.empty();) {
      const auto next = std::min_element(queues.begin(), queues.end(), [&](const auto& a, const auto& b) {
        return urgency(a.second) < urgency(b.second);
      });
      Queue& queue = next->second;
      if (!best.empty() && (goal == Goal::first_fit || effort_ > queue.budget())) break;
      const Option option = queue.options.front();
      queue.options.pop_front();
      Candidate candidate = dry_run_of(option);
      if (candidate.cost.peak_bytes() <= machine_.memory_bytes()) {
        queue.correction = candidate.cost.seconds / option.estimate.seconds;
        const auto known = best.try_emplace(option.choice.keeping({}), candidate).first;
        if (candidate.cost.seconds < known->second.cost.seconds) known->second = std::move(candidate);
      } else {
        queue.note_miss(option);
      }
      if (queue.options.empty()) queues.erase(next);
    }
    if (!best.empty()) return {shortlist(best), {}};
    if (!leanest_ || goal == Goal::first_fit) return {};
    Candidate leanest = dry_run_of(*leanest_);
    if (leanest.cost.peak_bytes() <= machine_.memory_bytes()) return {{leanest}, {}};
    return {{}, leanest};
  }

 private:
  double memory() const { return static_cast<double>(machine_.memory_bytes()); }

  // Lower is better.
  double score(const Estimate& estimate) const {
    return estimate.seconds *
           (estimate.bytes > memory() ? kOverflowFactor * std::pow(estimate.bytes / memory(), kOverflowPower) : 1);
  }

  void visit(const MeshChoice& choice) {
    if (!visited_.insert(choice).second) return;
    const Config config = space_.config_of(choice, std::nullopt);
    const Mesh mesh = make_mesh(config, ranks_);
    BlockEstimator estimator(config, model_, mesh, machine_);
    std::vector<Option> options;
    double best = kNever;
    for (const int microbatches : space_.microbatch_counts(choice)) {
      double own = kNever;
      bool all_fit = true;
      try {
        for (const Tuning& tuning : space_.tunings(choice, microbatches)) {
          const Estimate& estimate = options.emplace_back(Option{choice, tuning, estimator.estimate(tuning)}).estimate;
          if (!leanest_ || estimate.bytes < kLeaner * leanest_->estimate.bytes) leanest_ = options.back();
          own = std::min(own, score(estimate));
          all_fit = all_fit && estimate.bytes < kLikelyFits * memory();
        }
      } catch (const std::length_error&) {
        continue;  // no machine holds such a microbatch, but a smaller one may do
      }
      if (all_fit && own > best) break;  // smaller microbatches would only be slower
      best = std::min(best, own);
    }
    effort_ += kBlockSetUp + estimator.calls();
    frontiers_[choice.kind()].emplace(best, choice);
    keep_best(std::move(options));
  }

  // Of one mesh's options, this keeps each schedule's best, and some leaner ones in case that turns out not to fit.
  void keep_best(std::vector<Option> options) {
    std::ranges::stable_sort(options, {}, [&](const Option& option) { return score(option.estimate); });
    std::map<PipelineKind, double> least_bytes;
    for (const Option& option : options) {
      double& bytes = least_bytes.try_emplace(option.tuning.schedule, kNever).first->second;
      if (bytes < kSurelyFits * memory() || option.estimate.bytes > kClearlyLeaner * bytes) continue;
      bytes = option.estimate.bytes;
      options_.push_back(option);
    }
  }

  Candidate dry_run_of(const Option& option) {
    Config config = space_.config_of(option.choice, option.tuning);
    const StepCost cost = step_cost(make_job(config, ranks_), machine_);
    effort_ += kBlockSetUp * config.model.num_hidden_layers + cost.calls;
    return {std::move(config), cost};
  }

  // Lists equal layouts once, except that each mode's best full grid is always shown.
  static std::vector<Candidate> shortlist(const std::map<MeshChoice, Candidate>& best) {
    std::vector<std::pair<MeshChoice, Candidate>> all(best.begin(), best.end());
    std::ranges::stable_sort(all, {}, [](const auto& entry) { return entry.second.cost.seconds; });
    std::vector<Candidate> list;
    std::set<MeshChoice::Kind> kinds;
    std::set<MeshChoice> listed;  // in their plain spelling
    for (auto& [choice, candidate] : all) {
      const bool is_new_kind = !kinds.contains(choice.kind());
      const bool stands_for_its_mode = is_new_kind && choice.has_full_grid();
      if (!stands_for_its_mode && listed.contains(choice.plain())) continue;
      if (!is_new_kind && list.size() >= kListed) continue;
      kinds.insert(choice.kind());
      listed.insert(choice.plain());
      list.push_back(std::move(candidate));
    }
    return list;
  }

  Space space_;
  ModelOutline model_;
  int ranks_;
  Machine machine_;
  Index effort_ = 0;
  std::set<MeshChoice> visited_;
  std::map<MeshChoice::Kind, std::set<std::pair<double, MeshChoice>>> frontiers_;  // meshes to expand, by score
  std::vector<Option> options_;
  std::optional<Option> leanest_;
};

}  // namespace

Found search(const Config& config, int ranks, const LayoutKeys& fixed, const Machine& machine, Goal goal) {
  Search search(config, ranks, fixed, machine);
  search.explore(goal == Goal::fastest ? kEstimateBudget : kFirstFitBudget);
  return search.finish(goal);
}

}  // namespace vit
