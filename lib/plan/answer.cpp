#include "lib/plan/answer.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "lib/base/table.hpp"
#include "lib/base/units.hpp"
#include "lib/config/keys.hpp"
#include "lib/models/registry.hpp"

namespace vit {
namespace {

using Json = nlohmann::ordered_json;

// The keys of a `parallel` block that can take the place of the config's own, with their values in YAML.
std::vector<std::pair<std::string, std::string>> block_of(const Config& config) {
  std::vector<std::pair<std::string, std::string>> block;
  for (const Key& key : config_keys()) {
    if (!key.name.starts_with(full_key(""))) continue;
    const std::string leaf = key.name.substr(key.name.find('.') + 1);
    if (leaf == "ep_size" && config.parallel.ep_size == 1) continue;
    if (config.origins.contains(key.name) || (layout_keys().contains(leaf) && !is_open(config, leaf)))
      block.emplace_back(leaf, key.show(config));
  }
  return block;
}

// The largest part of a step's time, in words.
std::string bound_of(const Job& job, const StepCost& cost) {
  std::vector<std::pair<double, std::string>> parts{{cost.spent.matmuls, "matmuls"},
                                                    {cost.spent.passes, "memory bandwidth"},
                                                    {cost.spent.overheads, "small operations"},
                                                    {cost.idle, "pipeline idle time"}};
  for (const auto& [axes, seconds] : cost.spent.traffic)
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
  Index places = 1;  // the number of parts into which the tensor axes split a microbatch's samples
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

std::vector<std::string> row_of(const Job& job, const StepCost& cost, const Throughput& throughput) {
  const double rate = throughput.samples_per_second(cost) * static_cast<double>(throughput.tokens.value_or(1));
  const double epoch = throughput.epoch_seconds(cost);
  const char* mark = cost.all_ranks ? "" : "+";
  return {format_seconds(cost.seconds),
          rate < 100 ? fmt::format("{:.3g}", rate) : format_count(std::llround(rate)),
          format_share(throughput.share_of_peak(cost)),
          epoch < 60 ? format_seconds(epoch) : format_duration(epoch),
          format_bytes(cost.peak_bytes()) + mark,
          format_bytes(cost.sent) + mark,
          format_share(cost.spent.computing() / cost.seconds),
          format_share(cost.spent.all_traffic() / cost.seconds),
          format_share(cost.idle / cost.seconds),
          bound_of(job, cost),
          name_of(job) + (ranks_without_samples(job) > 0 ? " *" : "")};
}

// A machine's file does not say how many cores a CPU rank has.
std::string sbatch_line(int ranks, const Machine& machine) {
  const bool on_gpus = machine.device == Device::cuda;
  const Index nodes = ceil_div(ranks, machine.ranks_per_host);
  const Index each = std::min<Index>(ranks, machine.ranks_per_host);
  return fmt::format("sbatch --nodes={} {}--ntasks-per-node={} {} scripts/slurm/{}_{}.sh --config FILE", nodes,
                     nodes * each == ranks ? "" : fmt::format("--ntasks={} ", ranks), each,
                     on_gpus ? fmt::format("--gpus-per-node={}", each) : "--cpus-per-task=CORES",
                     on_gpus ? "gpu" : "cpu", nodes == 1 ? "one_node" : "many_nodes");
}

}  // namespace

Throughput::Throughput(const Config& config, int ranks, const Machine& machine, Index train_samples)
    : batch_size(config.train.batch_size),
      steps_per_epoch(config.data.drop_last ? std::max<Index>(1, train_samples / batch_size)
                                            : ceil_div(train_samples, batch_size)) {
  const Model& model = model_of(config);
  if (model.task().batch_shape(config).target_per_token) tokens = model.stream(config).tokens;
  Config alone = config;
  alone.parallel = {};
  alone.train.batch_size = 1;
  alone.optimizer.name = OptimizerKind::adamw;  // Muon's matmuls are not the model's, and do not grow with the batch
  const double flops = step_cost(make_job(alone, 1), machine).spent.flops * static_cast<double>(batch_size);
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
  if (config.parallel.ep_size > 1) parts.push_back("ep " + config.show("parallel.ep_size"));
  if (config.parallel.tp_size > 1) parts.push_back(grid_name(job));
  if (parts.empty()) parts.emplace_back("one rank");
  if (job.pipeline.microbatches > 1) parts.push_back(counted(job.pipeline.microbatches, "microbatch", "microbatches"));
  if (config.parallel.keep_gathered != KeepGathered{}) parts.push_back("keep " + config.show("parallel.keep_gathered"));
  if (config.parallel.recompute) parts.emplace_back("recompute");
  return fmt::format("{}", fmt::join(parts, ", "));
}

Json layout_json(const Job& job, const StepCost& cost, const Throughput& throughput) {
  Json parallel;
  for (const auto& [key, text] : block_of(job.config)) {
    const Json value = Json::parse(text, nullptr, false);
    parallel[key] = value.is_discarded() ? Json(text) : value;
    if (key == "topo_order" && text.starts_with('[')) parallel[key] = job.config.parallel.topo_order;
  }
  Json traffic = Json::object();
  for (const auto& [axes, seconds] : cost.spent.traffic) traffic[job.mesh.name(axes)] = seconds;
  const Footprint& bytes = cost.footprint;
  return {{"parallel", parallel},
          {"step_seconds", cost.seconds},
          {"samples_per_second", throughput.samples_per_second(cost)},
          {"tokens_per_second",
           throughput.tokens ? Json(throughput.samples_per_second(cost) * static_cast<double>(*throughput.tokens))
                             : Json()},
          {"share_of_peak", throughput.share_of_peak(cost)},
          {"epoch_seconds", throughput.epoch_seconds(cost)},
          {"ranks_without_samples", ranks_without_samples(job)},
          {"peak_bytes", cost.peak_bytes()},
          {"comm_bytes", cost.sent},
          {"all_ranks", cost.all_ranks},
          {"name", name_of(job)},
          {"bound", bound_of(job, cost)},
          {"flops", cost.spent.flops},
          {"messages", cost.spent.messages},
          {"seconds",
           {{"products", cost.spent.matmuls},
            {"memory", cost.spent.passes},
            {"operations", cost.spent.overheads},
            {"traffic", traffic},
            {"idle", cost.idle}}},
          {"bytes",
           {{"parameters", bytes.parameters},
            {"gradients", bytes.gradients},
            {"optimizer", bytes.optimizer},
            {"activations", bytes.activations},
            {"buffers", bytes.buffers},
            {"other", cost.other_bytes}}}};
}

std::string layouts_text(const std::vector<Candidate>& layouts, int ranks, const Machine& machine,
                         const Throughput& throughput) {
  Table table({"step", throughput.tokens ? "tokens/s" : "samples/s", "of peak", "epoch", "memory", "sent", "computing",
               "traffic", "idle", "bound by", "layout, slowest axis first"});
  std::vector<Index> unused;
  for (const auto& [config, cost] : layouts) {
    const Job job = make_job(config, ranks);
    table.add(row_of(job, cost, throughput));
    unused.push_back(ranks_without_samples(job));
  }
  std::string text =
      "Predicted for the busiest rank: the fastest layouts that fit, and the fastest of each other kind\n" +
      table.text();
  if (!layouts.back().cost.all_ranks) text += "+: not every rank was looked at, so one may have more\n";
  if (*std::max_element(unused.begin(), unused.end()) > 0) text += "*: some ranks get no sample\n";
  if (unused.front() > 0) {
    text += fmt::format(
        "\nWarning: in the first layout, {} of {} ranks get no sample. Raise train.batch_size, or use fewer ranks.\n",
        format_count(unused.front()), format_count(ranks));
  }
  const auto& [config, cost] = layouts.front();
  const Footprint& bytes = cost.footprint;
  text += fmt::format(
      "\nThe first holds parameters {}, gradients {}, optimizer {}, activations {}, buffers {}.\n"
      "To run it, paste the block below over the config's, and launch {} ranks. Under SLURM:\n\n  {}\n\nparallel:\n",
      format_bytes(bytes.parameters), format_bytes(bytes.gradients), format_bytes(bytes.optimizer),
      format_bytes(bytes.activations), format_bytes(bytes.buffers + cost.other_bytes), ranks,
      sbatch_line(ranks, machine));
  // `dp_size` follows from the number of ranks, so without it the block also runs on more or fewer replicas.
  for (const auto& [key, value] : block_of(config)) {
    if (key != "dp_size" && (key != "tp_grid" || config.parallel.tp_mode != "1d"))
      text += fmt::format("  {}: {}\n", key, value);
  }
  return text;
}

}  // namespace vit
