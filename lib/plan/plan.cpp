#include "lib/plan/plan.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>
#include <nlohmann/json.hpp>

#include "lib/base/error.hpp"
#include "lib/base/json.hpp"
#include "lib/base/units.hpp"
#include "lib/engine/summary.hpp"
#include "lib/models/registry.hpp"
#include "lib/plan/answer.hpp"

namespace vit {
namespace {

using Json = nlohmann::ordered_json;

constexpr Index kMostRanks = Index{1} << 20U;

// The simulated operations for finding the busiest ranks, which take a second or two. The best layouts get them first.
constexpr Index kAllRanksBudget = 10'000'000;

// The number of ranks does not depend on the tensor mode, which may still be `auto`. Other keys are checked as usual.
int count_ranks(Config config, std::optional<int> ranks) {
  config.parallel.tp_mode = "1d";
  config.parallel.tp_depth.reset();
  config.parallel.tp_grid.reset();
  return make_mesh(config, ranks).ranks();
}

// Fixed keys that contradict one another would make the search find no layout, or overlook one of them.
void check_fixed(const Config& config, const LayoutKeys& fixed) {
  const ParallelConfig& parallel = config.parallel;
  const auto refuse = [&](const char* key, const char* other) {
    if (!fixed.contains(key) || !fixed.contains(other)) return;
    throw InputError(
        fmt::format("{}, which cannot be when {}", config.quote(full_key(key)), config.quote(full_key(other))));
  };
  if (parallel.sequence_parallel && parallel.tp_mode != "1d") refuse("sequence_parallel", "tp_mode");
  if (parallel.virtual_pp_size > 1 && parallel.pp_schedule != PipelineKind::interleaved)
    refuse("virtual_pp_size", "pp_schedule");
  if (parallel.tp_size % parallel.tp_depth.value_or(1) != 0) refuse("tp_depth", "tp_size");
  double places = 1;
  for (const Index side : parallel.tp_grid.value_or(std::vector{parallel.tp_size})) places *= static_cast<double>(side);
  if (places != static_cast<double>(parallel.tp_size)) refuse("tp_grid", "tp_size");
}

Found checked_search(const Config& config, int ranks, const LayoutKeys& fixed, const Machine& machine) try {
  check_fixed(config, fixed);
  Found found = search(config, ranks, fixed, machine);
  if (!found.layouts.empty() || found.leanest) return found;
  std::vector<std::string> quotes;
  for (const std::string& key : fixed) {
    const bool shapes_mesh = key.starts_with("tp_") || key.ends_with("_size") || key == "topo_order";
    if (shapes_mesh && config.origins.contains(full_key(key))) quotes.push_back(config.quote(full_key(key)));
  }
  if (quotes.empty()) throw std::length_error("no layout survived its dry run");
  throw InputError(
      fmt::format("this model has no layout on {} in which {}", counted(ranks, "rank"), fmt::join(quotes, ", and ")));
} catch (const std::length_error&) {
  throw InputError("a step of this model, at this train.batch_size, needs more memory than any machine has");
}

// A number of ranks on which the job fits, or 0. It tries 2, 3, 4, 6, 8, 12 and so on, times the fixed parallel sizes,
// and starts where the weights, gradients and optimizer state alone would fit.
int ranks_that_fit(const Config& config, int ranks, const LayoutKeys& fixed, const Machine& machine) {
  constexpr int kMostTries = 10;
  const ParallelConfig& parallel = config.parallel;
  Index unit = 1;
  for (const auto& [key, size] : {std::pair{"tp_size", parallel.tp_size},
                                  {"pp_size", parallel.pp_size},
                                  {"sharding_size", parallel.sharding_size},
                                  {"sep_size", parallel.sep_size},
                                  {"dp_size", parallel.dp_size.value_or(1)}}) {
    unit *= fixed.contains(key) ? size : 1;
  }
  Config alone = config;
  alone.parallel = {};
  double state = 0;
  for (const StageParameters stages = make_job(alone, 1).parameters(); const ParameterSpec& spec : stages.front()) {
    const Index slots = std::ssize(Optimizer::slot_names(config.optimizer, config.train, spec.training));
    const Index bytes =
        spec.training.frozen ? size_of(operand_type(config.precision)) : 4 * (slots + 1);  // with `grad`
    state += static_cast<double>(bytes * spec.rows.size() * spec.cols.size());
  }

  int tries = 0;
  for (Index times = 2; times * unit <= kMostRanks && tries < kMostTries;
       times += std::bit_floor<std::uint64_t>(times) / 2) {
    const auto more = static_cast<int>(times * unit);
    if (more <= ranks || state > static_cast<double>(machine.for_job(more).memory_bytes()) * more) continue;
    ++tries;
    try {
      if (!search(config, more, fixed, machine, Goal::first_fit).layouts.empty()) return more;
    } catch (const std::length_error&) {
      continue;
    }
  }
  return 0;
}

struct Epoch {
  Index samples;
  std::string note;  // says so if the number is only an example
};

// The planner reads no data. If neither a flag nor the config gives an epoch's length, it takes a familiar one.
Epoch epoch_of(const Config& config, const PlanQuestion& question) {
  constexpr Index kExampleSamples = 50'000;
  constexpr Index kExampleTokens = 1'000'000'000;
  const Model& model = model_of(config);
  const std::optional<Index> known =
      question.train_samples ? question.train_samples : model.task().known_train_samples(config);
  if (known) return {*known, ""};
  const std::string advice = ". --train-samples gives your own number";
  if (!model.task().batch_shape(config).target_per_token) return {kExampleSamples, ", as in CIFAR-10" + advice};
  return {ceil_div(kExampleTokens, model.stream(config).tokens), ", which hold a billion tokens" + advice};
}

}  // namespace

std::string plan_layouts(Config config, const PlanQuestion& question, bool json) {
  const int ranks = question.ranks ? *question.ranks : count_ranks(config, std::nullopt);
  LayoutKeys fixed;
  for (const std::string& key : layout_keys()) {
    const auto origin = config.origins.find(full_key(key));
    if (origin != config.origins.end() && origin->second.starts_with("--set ") && !is_open(config, key))
      fixed.insert(key);
  }
  if (fixed.contains("sequence_parallel") && config.parallel.sequence_parallel && fixed.insert("tp_mode").second)
    config.parallel.tp_mode = "1d";
  Machine machine = find_machine(config);
  if (question.ranks_per_host) machine = machine.with_ranks_per_host(*question.ranks_per_host);
  const Index memory = machine.for_job(ranks).memory_bytes();
  Found found = checked_search(config, ranks, fixed, machine);
  Index budget = kAllRanksBudget;
  for (auto& [chosen, cost] : found.layouts) cost = over_all_ranks(cost, make_job(chosen, ranks), machine, budget);
  const int needed = found.leanest ? ranks_that_fit(config, ranks, fixed, machine) : 0;
  const Epoch epoch = epoch_of(config, question);
  const Throughput throughput(config, ranks, machine, epoch.samples);

  if (json) {
    Json answer{{"machine", machine.description},
                {"ranks_per_host", machine.ranks_per_host},
                {"memory_bytes", memory},
                {"train_samples", epoch.samples},
                {"layouts", Json::array()}};
    for (const auto& [chosen, cost] : found.layouts)
      answer["layouts"].push_back(layout_json(make_job(chosen, ranks), cost, throughput));
    if (found.leanest) answer["ranks_needed"] = needed > 0 ? Json(needed) : Json();
    return json_line(answer) + "\n";
  }

  const Model& model = model_of(config);
  const char* sample = model.task().words().sample;
  std::string text = fmt::format(
      "machine  {}\n{}ranks    {} on {}, with {} each\njob      {} parameters, {} tokens, {} in a batch, {}\n",
      machine.description,
      config.parallel.machine ? "" : "         This is a default. Set parallel.machine, or see `vit_train measure`\n",
      format_count(ranks), counted(ceil_div(ranks, machine.ranks_per_host), "host"), format_bytes(memory),
      format_count(count_parameters(make_job((found.leanest ? *found.leanest : found.layouts[0]).config, ranks))),
      model.stream(config).tokens, counted(config.train.batch_size, sample), config.show("precision"));
  text += fmt::format("epoch    {}{}\n", counted(epoch.samples, sample), epoch.note);
  if (!fixed.empty()) text += fmt::format("fixed    {}\n", fmt::join(fixed, ", "));
  if (!found.leanest) return text + "\n" + layouts_text(found.layouts, ranks, machine, throughput);
  return text +
         fmt::format("\nNothing fits. The leanest layout needs {}: {}\n{}\n",
                     format_bytes(found.leanest->cost.peak_bytes()), name_of(make_job(found.leanest->config, ranks)),
                     needed > 0 ? fmt::format("It would fit on {} ranks. Not every smaller number was tried.", needed)
                                : "No larger number of ranks that was tried fits either.");
}

void choose_tensor_mode(Config& config, std::optional<int> ranks, const World& world) {
  ParallelConfig& parallel = config.parallel;
  const bool is_auto = parallel.tp_mode == "auto";  // a later check finds ranks whose configs differ
  std::array<Index, 4> choice{};                    // the mode's index in `modes()`, and its grid
  world.run_or_fail_on_all_ranks([&] {
    if (world.rank() != 0 || !is_auto) return;
    LayoutKeys fixed = layout_keys();
    std::erase_if(fixed, [&](const std::string& key) { return is_open(config, key); });
    const Found found = checked_search(config, count_ranks(config, ranks), fixed, find_machine(config));
    if (found.leanest) {
      config.warnings.push_back(
          fmt::format("no tensor mode is predicted to fit, so the leanest is used, with {} on a rank; `vit_train plan` "
                      "searches the other keys too",
                      format_bytes(found.leanest->cost.peak_bytes())));
    }
    const ParallelConfig& chosen = (found.leanest ? *found.leanest : found.layouts.front()).config.parallel;
    choice[0] = find_mode(chosen.tp_mode, chosen.sequence_parallel) - modes().data();
    std::copy(chosen.tp_grid->begin(), chosen.tp_grid->end(), choice.begin() + 1);
  });
  world.max(choice);
  if (!is_auto) return;
  const Mode& mode = modes().at(choice[0]);
  parallel.tp_mode = mode.name;
  parallel.sequence_parallel = mode.sequence_parallel;
  parallel.tp_grid.emplace(choice.begin() + 1, choice.begin() + 1 + std::ssize(mode.axes));
}

}  // namespace vit
