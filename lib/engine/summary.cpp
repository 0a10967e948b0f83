#include "lib/engine/summary.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "lib/base/units.hpp"

namespace vit {

Index count_parameters(const Job& job, Counted counted) {
  Index count = 0;
  for (const auto& stage : job.parameters()) {
    for (const ParameterSpec& spec : stage) {
      if (!spec.is_copy && (counted == Counted::all || !spec.training.frozen))
        count += spec.rows.size() * spec.cols.size();
    }
  }
  return count;
}

Index checkpoint_bytes(const Job& job) {
  Index values = 0;
  for (const auto& stage : job.parameters()) {
    for (const ParameterSpec& spec : stage) {
      const Index slots = std::ssize(Optimizer::slot_names(job.config.optimizer, job.config.train, spec.training));
      if (!spec.is_copy) values += spec.rows.size() * spec.cols.size() * slots;
    }
  }
  return values * size_of(DType::f32);
}

std::vector<Footprint> dry_run_stages(const Job& job) {
  std::vector<Footprint> stages(job.pipeline.stages);
  for (int stage = 0; stage < job.pipeline.stages; ++stage)
    stages[stage] = dry_run(job, job.mesh.first_rank_of_stage(stage));
  return stages;
}

std::string summarise(const Job& job, const std::vector<Footprint>& stages, Detail detail) {
  const Config& config = job.config;
  const Mesh& mesh = job.mesh;
  std::string layout = counted(mesh.ranks(), "rank");
  const char* separator = " = ";
  for (const Axis axis : mesh.used_axes())
    layout += fmt::format("{}{} {}", std::exchange(separator, " x "), mesh.name(axis), mesh.size(axis));
  if (mesh.size(tensor_axes()) > 1) layout += fmt::format(", tensor mode {}", mesh.mode().name);
  if (mesh.size(tensor_axes()) > 1 && mesh.mode().sequence_parallel) layout += " with sequence parallelism";
  if (mesh.size(Axis::pp) > 1) layout += ", schedule " + config.show("parallel.pp_schedule");
  if (job.pipeline.chunks > 1) layout += fmt::format(", {} chunks a stage", job.pipeline.chunks);
  if (mesh.size(Axis::sharding) > 1) layout += ", ZeRO stage " + config.show("parallel.sharding_stage");
  if (mesh.size(Axis::sep) > 1) layout += ", " + config.show("parallel.sep_mode");
  layout += job.model->layout_note(config, mesh, detail);

  const ModelConfig& model = config.model;
  const std::string frozen =
      model.freeze_layers ? fmt::format(" ({} train)", format_count(count_parameters(job, Counted::trained))) : "";
  const Footprint& most = *std::max_element(stages.begin(), stages.end(),
                                            [](const auto& a, const auto& b) { return a.memory() < b.memory(); });
  return fmt::format(
      "mesh     {}\n"
      "model    {} parameters{}: {}, width {}, {}, MLP {}, {} tokens{}\n"
      "batch    {} in {}, {}\n"
      "memory   {} per rank: parameters {}, gradients {}, optimizer {}, activations {}, buffers {}",
      layout, format_count(count_parameters(job)), frozen, counted(model.num_hidden_layers, "layer"), model.hidden_size,
      counted(model.num_attention_heads, "head"), model.intermediate_size, job.model->stream(config).tokens,
      job.model->size_note(config), counted(config.train.batch_size, job.task().words().sample),
      counted(job.pipeline.microbatches, "microbatch", "microbatches") +
          (job.slices.count() > 1 ? " of " + counted(job.slices.count(), "slice") : ""),
      config.show("precision") + (config.parallel.recompute ? ", with recompute" : ""), format_bytes(most.memory()),
      format_bytes(most.parameters), format_bytes(most.gradients), format_bytes(most.optimizer),
      format_bytes(most.activations), format_bytes(most.buffers));
}

// Tensor groups talk several times in every layer, so they want the fastest links.
std::optional<std::string> placement_advice(const Job& job, const Hosts& hosts) {
  if (!crosses_hosts(job.mesh, tensor_axes(), hosts)) return std::nullopt;
  const std::string problem = "tensor-parallel groups cross hosts, which slows every layer";
  Config config = job.config;
  std::vector<std::string>& order = config.parallel.topo_order;
  std::erase(order, "tp");
  for (auto position = std::ssize(order); position >= 0; --position) {
    order.insert(order.begin() + position, "tp");
    if (!crosses_hosts(make_mesh(config, job.mesh.ranks()), tensor_axes(), hosts)) {
      return fmt::format("{}; parallel.topo_order: {} keeps each on one host", problem,
                         config.show("parallel.topo_order"));
    }
    order.erase(order.begin() + position);
  }
  return fmt::format("{}; no order avoids that unless each host has a multiple of {} consecutive ranks", problem,
                     config.parallel.tp_size);
}

}  // namespace vit
