#include "lib/plan/answer.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "lib/config/keys.hpp"
#include "lib/io/table.hpp"
#include "lib/io/units.hpp"

namespace vit {
namespace {

using Json = nlohmann::ordered_json;

// The keys of a `parallel` block that can take the place of the config's own, with their values in YAML.
std::vector<std::pair<std::string, std::string>> block_of(const Config& config) {
  std::vector<std::pair<std::string, std::string>> block;
  for (const Key& key : config_keys()) {
    if (!key.name.starts_with(full_key(""))) continue;
    const std::string leaf = key.name.substr(key.name.find('.') + 1);
    if (config.origins.contains(key.name) || (layout_keys().contains(leaf) && !is_open(config, leaf)))
      block.emplace_back(leaf, key.show(config));
  }
  return block;
}

// What takes the most of a step.
std::string bound_of(const Job& job, const Price& price) {
  std::vector<std::pair<double, std::string>> parts{{price.spent.products, "products"},
                                                    {price.spent.passes, "memory bandwidth"},
                                                    {price.spent.overheads, "small operations"},
                                                    {price.idle, "pipeline idle time"}};
  for (const auto& [axes, seconds] : price.spent.traffic)
    parts.emplace_back(seconds, "traffic over " + job.mesh.name(axes));
  return std::max_element(parts.begin(), parts.end())->second;
}

// A grid whose axes all split rows is data parallelism or ZeRO. The search offers one only if fixed keys force it to.
std::string grid_name(const Job& job) {
  const Mesh& mesh = job.mesh;
  std::string name = fmt::format("{} {}{}", mesh.mode().name, fmt::join(*job.config.parallel.tp_grid, "x"),
                                 mesh.mode().sequence_parallel ? " sequence" : "");
  std::vector<std::string> plain;
  for (const Axis axis : mesh.canonical(tensor_axes())) {
    const Duty duty = mesh.duty(axis, Half::first);
    if (duty.role != Role::r) return name;
    plain.push_back(fmt::format("{} {}", duty.stored == Stored::whole ? "dp" : "sharding", mesh.size(axis)));
    if (duty.stored != Stored::whole) plain.back() += " stage 3";
  }
  return fmt::format("{} (spelled {})", fmt::join(plain, ", "), name);
}

// The first microbatch is the largest, so a rank that gets none of its samples never multiplies any.
Index ranks_without_samples(const Job& job) {
  const Mesh& mesh = job.mesh;
  Index places = 1;  // over which a replica deals out a microbatch
  for (const Axis axis : mesh.mode_axes()) places *= mesh.duty(axis, Half::first).role == Role::r ? mesh.size(axis) : 1;
  const Index replicas = mesh.size(data_axes());
  Index empty = 0;
  for (Index replica = 0; replica < replicas; ++replica) {
    const Range samples = Range{0, job.config.train.batch_size}.share(replicas, replica);
    empty += std::max<Index>(0, places - samples.share(job.pipeline.microbatches, 0).size());
  }
  return empty * (mesh.ranks() / replicas / places);
}

std::string format_seconds(double seconds) {
  return seconds < 1 ? fmt::format("{:.4g} ms", 1e3 * seconds) : fmt::format("{:.4g} s", seconds);
}

std::string format_share(double share) { return fmt::format("{:.0f}%", 100 * share); }

std::vector<std::string> row_of(const Job& job, const Price& price, const Yardstick& yardstick) {
  const double rate = yardstick.samples_per_second(price);
  const double epoch = yardstick.epoch_seconds(price);
  const char* mark = price.all_ranks ? "" : "+";
  return {format_seconds(price.seconds),
          rate < 100 ? fmt::format("{:.3g}", rate) : format_count(std::llround(rate)),
          format_share(yardstick.share_of_peak(price)),
          epoch < 60 ? format_seconds(epoch) : format_duration(epoch),
          format_bytes(price.peak_bytes()) + mark,
          format_bytes(price.sent) + mark,
          format_share(price.spent.computing() / price.seconds),
          format_share(price.spent.all_traffic() / price.seconds),
          format_share(price.idle / price.seconds),
          bound_of(job, price),
          name_of(job) + (ranks_without_samples(job) > 0 ? " *" : "")};
}

}  // namespace

Yardstick::Yardstick(const Config& config, int ranks, const Machine& machine, Index train_images)
    : batch_size(config.train.batch_size),
      steps_per_epoch(config.data.drop_last ? std::max<Index>(1, train_images / batch_size)
                                            : ceil_div(train_images, batch_size)) {
  Config alone = config;
  alone.parallel = {};
  alone.train.batch_size = 1;
  const double flops = price(Job(alone, 1), machine).spent.flops * static_cast<double>(batch_size);
  seconds_at_peak = flops / (ranks * machine.for_job(ranks).peak_flops(config.precision));
}

std::string name_of(const Job& job) {
  const Mesh& mesh = job.mesh;
  const Config& config = job.config;
  std::vector<std::string> parts;
  for (const Axis axis : mesh.used_axes() - tensor_axes()) {
    std::string& part = parts.emplace_back(fmt::format("{} {}", mesh.name(axis), mesh.size(axis)));
    if (axis == Axis::sharding) part += " stage " + config.show("parallel.sharding_stage");
    if (axis == Axis::sep) part += " " + config.show("parallel.sep_mode");
    if (axis == Axis::pp) part += " " + config.show("parallel.pp_schedule");
    if (axis == Axis::pp && job.pipeline.chunks > 1) part += fmt::format(" x{}", job.pipeline.chunks);
  }
  if (config.parallel.tp_size > 1) parts.push_back(grid_name(job));
  if (parts.empty()) parts.emplace_back("one rank");
  if (job.pipeline.microbatches > 1) parts.push_back(counted(job.pipeline.microbatches, "microbatch", "microbatches"));
  if (config.parallel.keep_gathered != KeepGathered{}) parts.push_back("keep " + config.show("parallel.keep_gathered"));
  if (config.parallel.recompute) parts.emplace_back("recompute");
  return fmt::format("{}", fmt::join(parts, ", "));
}

Json layout_json(const Job& job, const Price& price, const Yardstick& yardstick) {
  Json parallel;
  for (const auto& [key, text] : block_of(job.config)) {
    const Json value = Json::parse(text, nullptr, false);
    parallel[key] = value.is_discarded() ? Json(text) : value;
    if (key == "topo_order" && text.starts_with('[')) parallel[key] = job.config.parallel.topo_order;
  }
  Json traffic = Json::object();
  for (const auto& [axes, seconds] : price.spent.traffic) traffic[job.mesh.name(axes)] = seconds;
  const Footprint& bytes = price.footprint;
  return {{"parallel", parallel},
          {"step_seconds", price.seconds},
          {"samples_per_second", yardstick.samples_per_second(price)},
          {"share_of_peak", yardstick.share_of_peak(price)},
          {"epoch_seconds", yardstick.epoch_seconds(price)},
          {"ranks_without_samples", ranks_without_samples(job)},
          {"peak_bytes", price.peak_bytes()},
          {"comm_bytes", price.sent},
          {"all_ranks", price.all_ranks},
          {"name", name_of(job)},
          {"bound", bound_of(job, price)},
          {"flops", price.spent.flops},
          {"messages", price.spent.messages},
          {"seconds",
           {{"products", price.spent.products},
            {"memory", price.spent.passes},
            {"operations", price.spent.overheads},
            {"traffic", traffic},
            {"idle", price.idle}}},
          {"bytes",
           {{"parameters", bytes.parameters},
            {"gradients", bytes.gradients},
            {"optimizer", bytes.optimizer},
            {"activations", bytes.activations},
            {"buffers", bytes.buffers},
            {"other", price.other_bytes}}}};
}

std::string layouts_text(const std::vector<Candidate>& layouts, int ranks, const Yardstick& yardstick) {
  Table table({"step", "samples/s", "of peak", "epoch", "memory", "sent", "computing", "traffic", "idle", "bound by",
               "layout, slowest axis first"});
  std::vector<Index> unused;
  for (const auto& [config, price] : layouts) {
    const Job job(config, ranks);
    table.add(row_of(job, price, yardstick));
    unused.push_back(ranks_without_samples(job));
  }
  std::string text =
      "Predicted for the busiest rank: the fastest layouts that fit, and the fastest of each other kind\n" +
      table.text();
  if (!layouts.back().price.all_ranks) text += "+: not every rank was looked at, so one may have more\n";
  if (*std::max_element(unused.begin(), unused.end()) > 0) text += "*: some ranks get no sample\n";
  if (unused.front() > 0) {
    text += fmt::format(
        "\nWarning: in the first layout, {} of {} ranks get no sample. Raise train.batch_size, or use fewer ranks.\n",
        format_count(unused.front()), format_count(ranks));
  }
  const auto& [config, price] = layouts.front();
  const Footprint& bytes = price.footprint;
  text += fmt::format(
      "\nThe first holds parameters {}, gradients {}, optimizer {}, activations {}, buffers {}. To use "
      "it:\n\nparallel:\n",
      format_bytes(bytes.parameters), format_bytes(bytes.gradients), format_bytes(bytes.optimizer),
      format_bytes(bytes.activations), format_bytes(bytes.buffers + price.other_bytes));
  for (const auto& [key, value] : block_of(config)) {
    if (key != "tp_grid" || config.parallel.tp_mode != "1d") text += fmt::format("  {}: {}\n", key, value);
  }
  return text;
}

}  // namespace vit
