#include "lib/plan/space.hpp"

#include <numeric>
#include <utility>

#include "lib/config/values.hpp"
#include "lib/models/registry.hpp"

namespace vit {
namespace {

constexpr int kLongestAxis = 256;  // of `sep` or a tensor grid; longer ones are slow to simulate, and to run
constexpr Index kMostChunks = 8;   // of a stage; more would save little idle time, and each adds traffic

bool has_depth(const Mode& mode) { return mode.axes[0].name == "depth"; }

std::vector<int> divisors(int number) {
  std::vector<int> found;
  for (int divisor = 1; divisor <= number; ++divisor) {
    if (number % divisor == 0) found.push_back(divisor);
  }
  return found;
}

// Whether a tensor axis with this role stores the operand that it leaves split, and so has to gather it.
bool gathers(const MeshChoice& choice, Role role) {
  const std::vector<ModeAxis>& axes = modes()[choice.mode].axes;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    for (const Duty& duty : {axes[i].first, axes[i].second}) {
      if (duty.role == role && duty.stored != Stored::whole && choice[tensor_axes()[i]] > 1) return true;
    }
  }
  return false;
}

}  // namespace

const LayoutKeys& layout_keys() {
  static const LayoutKeys keys{"tp_mode",       "tp_size",        "tp_depth",         "tp_grid",  "sequence_parallel",
                               "pp_size",       "pp_schedule",    "num_microbatches", "sep_size", "virtual_pp_size",
                               "sharding_size", "sharding_stage", "sep_mode",         "dp_size",  "topo_order",
                               "recompute",     "keep_gathered",  "ep_size"};
  return keys;
}

bool is_open(const Config& config, const std::string& key) {
  const std::string value = config.show(full_key(key));
  return value == "null" || value == "auto";
}

MeshChoice MeshChoice::plain() const {
  MeshChoice plain = keeping({});
  const auto size = [&](Axis axis) -> int& { return plain.sizes.at(static_cast<std::size_t>(axis)); };
  const std::vector<ModeAxis>& axes = modes()[mode].axes;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    int& side = size(tensor_axes()[i]);
    if (axes[i].first.role != Role::r || side == 1) continue;
    if (axes[i].first.stored == Stored::whole) {
      size(Axis::dp) *= std::exchange(side, 1);
    } else if (size(Axis::sharding) == 1 || plain.stage == 3) {
      size(Axis::sharding) *= std::exchange(side, 1);
      plain.stage = 3;
    }
  }
  if (plain.tp() == 1) plain.mode = 0;
  if (!has_depth(modes()[plain.mode])) return plain;
  // The depth has become `dp`, which leaves a 2D grid.
  plain.mode = find_mode("2d", false) - modes().data();
  std::rotate(&size(Axis::tp0), &size(Axis::tp1), plain.sizes.end());
  return plain;
}

Space::Space(const Config& config, int ranks, const LayoutKeys& fixed)
    : config_(config),
      given_(config.parallel),
      fixed_(fixed),
      ranks_(ranks),
      tokens_(model_of(config).stream(config).tokens),
      experts_(model_of(config).expert_layers(config) > 0 ? config.model.num_experts : 1),
      divisors_(divisors(ranks)) {}

std::vector<MeshChoice> Space::seeds() const {
  std::vector<MeshChoice> seeds;
  for (std::size_t mode = 0; mode < modes().size(); ++mode) {
    for (const int tp : sizes_for("tp_size", given_.tp_size, ranks_)) {
      std::vector<MeshChoice> meshes;
      for (const int pp : sizes_for("pp_size", given_.pp_size, ranks_ / tp)) {
        if (const std::optional<MeshChoice> choice = seed(mode, tp, pp)) meshes.push_back(*choice);
      }
      if (meshes.empty()) continue;
      for (MeshChoice choice : {meshes.front(), meshes[meshes.size() / 2], meshes.back()}) {
        seeds.push_back(normalised(choice.keeping({.inputs = true, .weights = true})));  // sends the least
        choice.stage = 3;
        if (!is_fixed("ep_size"))
          choice.ep = static_cast<int>(std::gcd(experts_, choice[Axis::dp] * choice[Axis::sharding]));
        seeds.push_back(normalised(choice));  // holds the least
      }
    }
  }
  return seeds;
}

std::vector<MeshChoice> Space::neighbours(const MeshChoice& choice) const {
  std::vector<MeshChoice> found;
  const auto add = [&](const auto& change) {
    MeshChoice other = choice;
    change(other);
    if (!is_fixed("ep_size")) other.ep = std::gcd(other.ep, other[Axis::dp] * other[Axis::sharding]);
    if (allows(other)) found.push_back(normalised(other));
  };
  for (std::size_t from = 0; from < kAxisCount; ++from) {
    for (int factor = 2, left = choice.sizes.at(from); left > 1; ++factor) {
      if (left % factor != 0) continue;
      while (left % factor == 0) left /= factor;
      for (std::size_t to = 0; to < kAxisCount; ++to) {
        add([&](MeshChoice& other) {
          other.sizes.at(from) /= factor;
          other.sizes.at(to) *= factor;
        });
      }
    }
  }
  for (std::size_t mode = 0; mode < modes().size(); ++mode) add([&](MeshChoice& other) { other.mode = mode; });
  for (const int ep : divisors_) {
    if (ep != choice.ep && ep <= experts_) add([&](MeshChoice& other) { other.ep = ep; });
  }
  for (const Index stage : {1, 2, 3}) add([&](MeshChoice& other) { other.stage = stage; });
  for (const SepMode mode : {SepMode::all_to_all, SepMode::ring_attn}) add([&](MeshChoice& o) { o.sep_mode = mode; });
  add([](MeshChoice& other) { other.sharding_first = !other.sharding_first; });
  add([](MeshChoice& other) { other.keeps_inputs = !other.keeps_inputs; });
  add([](MeshChoice& other) { other.keeps_weights = !other.keeps_weights; });
  return found;
}

std::set<int> Space::microbatch_counts(const MeshChoice& choice) const {
  const Index samples = ceil_div(config_.train.batch_size, Index{choice[Axis::dp]} * choice[Axis::sharding]);
  if (is_fixed("num_microbatches")) return {static_cast<int>(std::min(samples, given_.num_microbatches))};
  std::set<int> counts{static_cast<int>(samples)};
  for (int count : {1, choice[Axis::pp]}) {
    for (; count < samples; count *= 2) counts.insert(count);
  }
  return counts;
}

std::vector<Tuning> Space::tunings(const MeshChoice& choice, int microbatches) const {
  using enum PipelineKind;
  const Index most_chunks = config_.model.num_hidden_layers / choice[Axis::pp];
  std::vector<std::pair<PipelineKind, Index>> schedules;
  if (is_fixed("virtual_pp_size") && given_.virtual_pp_size > 1) {
    schedules = {{interleaved, given_.virtual_pp_size}};
  } else if (choice[Axis::pp] > 1) {
    schedules = {{one_f_one_b, 1}, {zero_bubble, 1}};  // gpipe is idle for as long as 1f1b, and holds more
    for (Index chunks = 2; chunks <= std::min(most_chunks, kMostChunks) && !is_fixed("virtual_pp_size"); ++chunks)
      schedules.emplace_back(interleaved, chunks);
  }
  if (is_fixed("pp_schedule"))
    std::erase_if(schedules, [&](const auto& schedule) { return schedule.first != given_.pp_schedule; });
  if (schedules.empty()) schedules = {{is_fixed("pp_schedule") ? given_.pp_schedule : one_f_one_b, 1}};

  std::vector<Tuning> found;
  for (const auto& [schedule, chunks] : schedules) {
    for (const bool recompute : {false, true}) {
      if (agrees("recompute", given_.recompute, recompute))
        found.push_back({schedule, static_cast<int>(chunks), microbatches, recompute});
    }
  }
  return found;
}

Config Space::config_of(const MeshChoice& choice, const std::optional<Tuning>& tuning) const {
  Config config = config_;
  ParallelConfig& parallel = config.parallel;
  parallel.tp_mode = modes()[choice.mode].name;
  parallel.sequence_parallel = modes()[choice.mode].sequence_parallel;
  parallel.tp_size = choice.tp();
  parallel.tp_depth.reset();
  parallel.tp_grid = choice.grid();
  parallel.pp_size = choice[Axis::pp];
  parallel.dp_size = choice[Axis::dp];
  parallel.sharding_size = choice[Axis::sharding];
  parallel.sharding_stage = choice.stage;
  parallel.sep_size = choice[Axis::sep];
  parallel.sep_mode = choice.sep_mode;
  parallel.ep_size = choice.ep;
  parallel.keep_gathered = {choice.keeps_inputs, choice.keeps_weights};
  if (!is_fixed("topo_order")) parallel.topo_order = ParallelConfig{}.topo_order;
  if (choice.sharding_first) parallel.topo_order = values::TopoOrder::named().names.at(1).second;
  parallel.virtual_pp_size = tuning ? tuning->chunks : 1;
  if (!tuning) return config;
  parallel.pp_schedule = tuning->schedule;
  if (!is_fixed("num_microbatches")) parallel.num_microbatches = tuning->microbatches;
  parallel.recompute = tuning->recompute;
  return config;
}

std::vector<int> Space::sizes_for(const char* key, Index given, int room) const {
  std::vector<int> found = divisors_;
  std::erase_if(found, [&](int size) { return room % size != 0 || !agrees(key, given, size); });
  return found;
}

std::optional<MeshChoice> Space::seed(std::size_t mode, int tp, int pp) const {
  const auto axes = static_cast<int>(modes()[mode].axes.size());
  std::vector<int> grid = even_grid(tp, axes);
  std::reverse(grid.begin(), grid.end());
  if (is_fixed("tp_depth") && axes > 1) {
    grid = even_grid(static_cast<int>(ceil_div(tp, *given_.tp_depth)), axes - 1);
    grid.insert(grid.begin(), static_cast<int>(*given_.tp_depth));
  }
  if (is_fixed("tp_grid")) grid.assign(given_.tp_grid->begin(), given_.tp_grid->end());
  if (std::ssize(grid) != axes || std::reduce(grid.begin(), grid.end(), 1.0, std::multiplies()) != tp) return {};
  grid.resize(tensor_axes().size(), 1);
  do {  // the first order of the sides may be another layout's spelling
    for (const int sep : sizes_for("sep_size", given_.sep_size, ranks_ / tp / pp)) {
      const int data = ranks_ / tp / pp / sep;
      for (const int dp : sizes_for("dp_size", given_.dp_size.value_or(1), data)) {
        const MeshChoice choice{mode,
                                {pp, dp, data / dp, sep, grid[0], grid[1], grid[2]},
                                is_fixed("ep_size") ? static_cast<int>(given_.ep_size) : 1};
        if (allows(choice)) return choice;
      }
    }
  } while (std::prev_permutation(grid.begin(), grid.begin() + axes));
  return {};
}

// A grid with a side of 1 may be another layout in disguise, which keys that are not fixed can spell more plainly.
bool Space::is_simplest(const MeshChoice& choice) const {
  if (choice.tp() == 1) return choice.mode == 0;
  const std::vector<ModeAxis>& axes = modes()[choice.mode].axes;
  const std::vector<Index> grid = choice.grid();
  if (has_depth(modes()[choice.mode]) && (grid[0] == 1 || grid[0] == choice.tp())) return false;
  if (choice.has_full_grid() || is_fixed("tp_size")) return true;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const bool has_other_keys = axes[i].first.stored == Stored::whole
                                    ? !is_fixed("dp_size")
                                    : !is_fixed("sharding_size") && !is_fixed("sharding_stage");
    if (grid[i] > 1 && axes[i].first.role == Role::r && has_other_keys) return false;
  }
  return true;
}

bool Space::allows(const MeshChoice& choice) const {
  // A factor that moves to a tensor axis which the mode does not have makes no mesh at all.
  const std::vector<Index> grid = choice.grid();
  if (std::reduce(grid.begin(), grid.end(), Index{1}, std::multiplies()) != choice.tp()) return false;
  return has_fixed_sizes(choice) && has_fixed_mode(choice) && fits_fixed_order(choice) && suits_model(choice) &&
         is_worth_offering(choice);
}

bool Space::has_fixed_sizes(const MeshChoice& choice) const {
  return agrees("pp_size", given_.pp_size, choice[Axis::pp]) && agrees("dp_size", given_.dp_size, choice[Axis::dp]) &&
         agrees("sharding_size", given_.sharding_size, choice[Axis::sharding]) &&
         agrees("sep_size", given_.sep_size, choice[Axis::sep]) && agrees("tp_size", given_.tp_size, choice.tp()) &&
         agrees("ep_size", given_.ep_size, choice.ep) && choice[Axis::dp] * choice[Axis::sharding] % choice.ep == 0;
}

bool Space::has_fixed_mode(const MeshChoice& choice) const {
  const Mode& mode = modes()[choice.mode];
  const std::vector<Index> grid = choice.grid();
  if (!agrees("tp_mode", given_.tp_mode, mode.name) || !agrees("tp_grid", given_.tp_grid, grid)) return false;
  if (is_fixed("tp_depth") && !(has_depth(mode) && given_.tp_depth == grid[0])) return false;
  // `sequence_parallel` only says which form of 1D competes with the other modes.
  const bool splits_in_1d = mode.axes.size() == 1 && choice.tp() > 1;
  return !splits_in_1d || agrees("sequence_parallel", given_.sequence_parallel, mode.sequence_parallel);
}

// A `topo_order` must list every axis whose size is above 1.
bool Space::fits_fixed_order(const MeshChoice& choice) const {
  if (!is_fixed("topo_order")) return true;
  const auto is_placed = [&](const char* axis, int size) {
    return size == 1 || std::count(given_.topo_order.begin(), given_.topo_order.end(), axis) > 0;
  };
  return is_placed("pp", choice[Axis::pp]) && is_placed("dp", choice[Axis::dp]) &&
         is_placed("sharding", choice[Axis::sharding]) && is_placed("sep", choice[Axis::sep]) &&
         is_placed("tp", choice.tp());
}

// A pipeline may not have more chunks than the model has blocks. `sep` may be longer than a sample, but only on
// request.
bool Space::suits_model(const MeshChoice& choice) const {
  const Index chunks = choice[Axis::pp] * (is_fixed("virtual_pp_size") ? given_.virtual_pp_size : 1);
  return chunks <= config_.model.num_hidden_layers && (is_fixed("sep_size") || choice[Axis::sep] <= tokens_);
}

bool Space::is_worth_offering(const MeshChoice& choice) const {
  if (!is_fixed("tp_size") && std::ranges::max(choice.grid()) > kLongestAxis) return false;
  if (!is_fixed("sep_size") && choice[Axis::sep] > kLongestAxis) return false;
  if (!is_fixed("ep_size") && choice.ep > experts_) return false;
  const bool asks_for_mode = is_fixed("tp_mode") || is_fixed("tp_grid") || is_fixed("tp_depth");
  if (!asks_for_mode) return is_simplest(choice);
  // A mode that was asked for must split something, unless its size leaves the search no say.
  return choice.tp() > 1 || ranks_ == 1 || is_fixed("tp_size") || is_fixed("tp_grid");
}

MeshChoice Space::normalised(MeshChoice choice) const {
  if (choice[Axis::sharding] == 1) choice.stage = 1;
  if (choice[Axis::sep] == 1) choice.sep_mode = SepMode::all_to_all;
  if (is_fixed("sharding_stage")) choice.stage = given_.sharding_stage;
  if (is_fixed("sep_mode")) choice.sep_mode = given_.sep_mode;
  if (choice[Axis::pp] == 1 || choice[Axis::dp] * choice[Axis::sharding] == 1 || is_fixed("topo_order"))
    choice.sharding_first = false;
  if (is_fixed("keep_gathered")) return choice.keeping(given_.keep_gathered);
  // ZeRO stage 3 that keeps its weights is stage 2, so only the tensor axes count.
  return choice.keeping(
      {choice.keeps_inputs && gathers(choice, Role::n), choice.keeps_weights && gathers(choice, Role::r)});
}

}  // namespace vit
