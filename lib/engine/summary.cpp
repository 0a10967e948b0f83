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
      const bool counts =
          counted == Counted::trained ? !spec.training.frozen && !spec.training.is_statistic : spec.is_of_the_model();
      const bool is_sparse = counted == Counted::active && spec.hub.experts > 0;
      if (counts && !spec.is_copy)
        count +=
            (is_sparse ? job.config.model.num_experts_per_tok * spec.rows.unit : spec.rows.size()) * spec.cols.size();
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
  if (mesh.size(expert_axes()) > 1)
    layout += fmt::format(", experts over {} of the replicas", mesh.size(expert_axes()));
  if (mesh.size(Axis::sep) > 1) layout += ", " + config.show("parallel.sep_mode");
  layout += job.model->layout_note(config, mesh, detail);

  const ModelConfig& model = config.model;
  const bool has_experts = job.model->expert_layers(config) > 0;
  std::string shares;
  if (has_experts) shares += fmt::format(" ({} active)", format_count(count_parameters(job, Counted::active)));
  if (model.freeze_layers || config.lora.r)
    shares += fmt::format(" ({} train{})", format_count(count_parameters(job, Counted::trained)),
                          config.lora.r ? ", with LoRA of rank " + config.show("lora.r") : "");
  const std::string mlp = has_experts
                              ? fmt::format("{} of {} experts of {}", model.num_experts_per_tok, model.num_experts,
                                            model.moe_intermediate_size.value_or(model.intermediate_size))
                              : fmt::format("MLP {}", model.intermediate_size);
  const Footprint& most = *std::max_element(stages.begin(), stages.end(),
                                            [](const auto& a, const auto& b) { return a.memory() < b.memory(); });
  return fmt::format(
      "mesh     {}\n"
      "model    {} parameters{}: {}, width {}, {}, {}, {} tokens{}\n"
      "batch    {} in {}, {}\n"
      "memory   {} per rank: parameters {}, gradients {}, optimizer {}, activations {}, buffers {}",
      layout, format_count(count_parameters(job)), shares, counted(model.num_hidden_layers, "layer"), model.hidden_size,
      counted(model.num_attention_heads, "head"), mlp, job.model->stream(config).tokens, job.model->size_note(config),
      counted(config.train.batch_size, job.task().words().sample),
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
