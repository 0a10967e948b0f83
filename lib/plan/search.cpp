#include "lib/plan/search.hpp"

#include <cmath>
#include <deque>
#include <utility>

#include "lib/plan/sketch.hpp"

namespace vit {
namespace {

// In operations on a Clock, of which a core runs several million a second.
constexpr Index kSketching = 5'000'000;
constexpr Index kPricing = 5'000'000;

constexpr std::size_t kListed = 10;
constexpr double kNever = std::numeric_limits<double>::infinity();

struct Option {
  MeshChoice choice;
  Tuning tuning;
  Estimate estimate;
};

// Keeps the order of equals. Clang rejects std::stable_sort of GCC 12's library, as deprecated within.
template <class Item>
void sort_by(std::vector<Item>& items, const auto& key) {
  std::multimap<double, Item> sorted;
  for (Item& item : items) {
    const double place = key(item);
    sorted.emplace(place, std::move(item));
  }
  items.clear();
  for (auto& [place, item] : sorted) items.push_back(std::move(item));
}

class Search {
 public:
  Search(const Config& config, int ranks, const LayoutKeys& fixed, const Machine& machine)
      : space_(config, ranks, fixed), ranks_(ranks), machine_(machine.for_job(ranks)) {}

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

  // Options queue by kind and schedule, since estimates err alike for those. Each queue's first is priced, and then the
  // options that look best once their queue's error is taken out.
  Found finish(Goal goal) {
    struct Queue {
      std::deque<Option> options;
      double factor = 0;  // from an estimate to a price; 0 until an option has fitted
      int misses = 0;
    };
    sort_by(options_, [&](const Option& option) { return score(option.estimate); });
    std::map<std::pair<MeshChoice::Kind, PipelineKind>, Queue> queues;
    for (const Option& option : options_) {
      if (option.estimate.bytes < 1.05 * memory())
        queues[{option.choice.kind(), option.tuning.schedule}].options.push_back(option);
    }
    const auto urgency = [&](const Queue& queue) {
      const double own = score(queue.options.front().estimate);
      return std::pair(queue.factor * own, own);
    };
    std::map<MeshChoice, Candidate> best;
    for (effort_ = 0; !queues.empty();) {
      const auto next = std::min_element(queues.begin(), queues.end(), [&](const auto& a, const auto& b) {
        return urgency(a.second) < urgency(b.second);
      });
      Queue& queue = next->second;
      if (!best.empty() && (goal == Goal::first_fit || effort_ > (queue.factor > 0 ? 1 : 2) * kPricing)) break;
      const Option option = queue.options.front();
      queue.options.pop_front();
      Candidate candidate = priced(option);
      if (candidate.price.peak_bytes() <= machine_.memory_bytes()) {
        queue.factor = candidate.price.seconds / option.estimate.seconds;
        const auto known = best.try_emplace(option.choice.keeping({}), candidate).first;
        if (candidate.price.seconds < known->second.price.seconds) known->second = std::move(candidate);
      } else if (++queue.misses % 4 == 0) {
        // The estimates leave out some memory here, so go on with options that need clearly less.
        std::erase_if(queue.options,
                      [&](const Option& other) { return other.estimate.bytes > 0.9 * option.estimate.bytes; });
      }
      if (queue.options.empty()) queues.erase(next);
    }
    if (!best.empty()) return {shortlist(best), {}};
    if (!leanest_ || goal == Goal::first_fit) return {};
    Candidate leanest = priced(*leanest_);
    if (leanest.price.peak_bytes() <= machine_.memory_bytes()) return {{leanest}, {}};
    return {{}, leanest};
  }

 private:
  double memory() const { return static_cast<double>(machine_.memory_bytes()); }

  // A layout that does not fit may lead to one that does, so it is only marked down.
  double score(const Estimate& estimate) const {
    return estimate.seconds * (estimate.bytes > memory() ? 1.2 * std::pow(estimate.bytes / memory(), 3) : 1);
  }

  void visit(const MeshChoice& choice) {
    if (!visited_.insert(choice).second) return;
    const Config config = space_.config_of(choice, std::nullopt);
    const Mesh mesh = make_mesh(config, ranks_);
    Sketch sketch(config, mesh, machine_);
    std::vector<Option> options;
    double best = kNever;
    for (const int microbatches : space_.microbatch_counts(choice)) {
      double own = kNever;
      bool all_fit = true;
      try {
        for (const Tuning& tuning : space_.tunings(choice, microbatches)) {
          const Estimate& estimate = options.emplace_back(Option{choice, tuning, sketch.estimate(tuning)}).estimate;
          if (!leanest_ || estimate.bytes < 0.99 * leanest_->estimate.bytes) leanest_ = options.back();
          own = std::min(own, score(estimate));
          all_fit = all_fit && estimate.bytes < 0.9 * memory();
        }
      } catch (const std::length_error&) {
        continue;
      }
      if (all_fit && own > best) break;  // smaller microbatches would only be slower
      best = std::min(best, own);
    }
    effort_ += kSetUp + sketch.calls();
    frontiers_[choice.kind()].emplace(best, choice);

    // For each schedule the best tuning, and some that need clearly less memory, in case the estimate is too kind.
    sort_by(options, [&](const Option& option) { return score(option.estimate); });
    std::map<PipelineKind, double> least_bytes;
    for (const Option& option : options) {
      double& bytes = least_bytes.try_emplace(option.tuning.schedule, kNever).first->second;
      if (bytes < 0.8 * memory() || option.estimate.bytes > 0.9 * bytes) continue;
      bytes = option.estimate.bytes;
      options_.push_back(option);
    }
  }

  Candidate priced(const Option& option) {
    Config config = space_.config_of(option.choice, option.tuning);
    const Price cost = price(Job(config, ranks_), machine_);
    effort_ += kSetUp * config.model.num_hidden_layers + cost.calls;
    return {std::move(config), cost};
  }

  static std::vector<Candidate> shortlist(const std::map<MeshChoice, Candidate>& best) {
    std::vector<std::pair<MeshChoice, Candidate>> all(best.begin(), best.end());
    sort_by(all, [](const auto& entry) { return entry.second.price.seconds; });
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
  int ranks_;
  Machine machine_;
  Index effort_ = 0;
  std::set<MeshChoice> visited_;
  std::map<MeshChoice::Kind, std::set<std::pair<double, MeshChoice>>> frontiers_;  // by kind
  std::vector<Option> options_;
  std::optional<Option> leanest_;
};

}  // namespace

Found search(const Config& config, int ranks, const LayoutKeys& fixed, const Machine& machine, Goal goal) {
  Search search(config, ranks, fixed, machine);
  search.explore(goal == Goal::fastest ? kSketching : kSketching / 8);
  return search.finish(goal);
}

}  // namespace vit
