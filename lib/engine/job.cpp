#include "lib/engine/job.hpp"

#include <cmath>

#include "lib/engine/lora.hpp"
#include "lib/nn/chunk.hpp"

namespace vit {
namespace {

PipelineShape pipeline_shape(const Config& config, const Mesh& mesh) {
  // Microbatches beyond a replica's samples would always be empty.
  const Index samples = ceil_div(config.train.batch_size, mesh.size(data_axes()));
  return {.stages = mesh.size(Axis::pp),
          .chunks = static_cast<int>(config.parallel.virtual_pp_size),
          .microbatches = static_cast<int>(std::min(config.parallel.num_microbatches, samples))};
}

SlicePlan slice_plan(const Job& job, const Placement& placement) {
  const Index replica = ceil_div(job.config.train.batch_size, job.mesh.size(data_axes()));
  return {job.config.parallel, job.mesh, ceil_div(replica, job.pipeline.microbatches),
          job.model->stream(job.config).tokens, placement};
}

// The embeddings have depth 0, block i has depth i + 1, and the last norm and the head come after those.
Training training_of(const ParameterSpec& spec, const Job& job, Index depth) {
  const Config& config = job.config;
  const OptimizerConfig& optimizer = config.optimizer;
  const bool is_adapter = spec.kind == ParameterSpec::Kind::adapter;
  if (job.phase == Phase::evaluation) return {.frozen = true};
  if (spec.kind == ParameterSpec::Kind::statistic) return {.is_statistic = true};
  if (config.lora.r && !is_adapter && !trains_whole(spec, *job.model, config)) return {.frozen = true};
  if (spec.in_head && !spec.tied) return {.lr_factor = optimizer.head_lr ? *optimizer.head_lr / optimizer.lr : 1};
  if (spec.tied) depth = 0;
  if (depth <= config.model.freeze_layers.value_or(-1)) return {.frozen = true};
  const bool suits_muon =
      (spec.kind == ParameterSpec::Kind::matrix || is_adapter) && (spec.block || optimizer.muon_convolutions);
  return {.lr_factor = std::pow(optimizer.layer_decay.value_or(1), config.model.num_hidden_layers + 1 - depth),
          .muon = optimizer.name == OptimizerKind::muon && suits_muon};
}

}  // namespace

Job::Job(const Model& family, Config settings, std::optional<int> ranks, Phase purpose)
    : model(&family),
      config(std::move(settings)),
      phase(purpose),
      mesh(make_mesh(config, ranks)),
      pipeline(pipeline_shape(config, mesh)),
      slices(slice_plan(*this, {.on_gpus = config.device == Device::cuda})),
      training(training_schedule(config.parallel.pp_schedule, pipeline)),
      evaluation(evaluation_schedule(pipeline)) {}

Job Job::placed(const Placement& placement) const {
  Job job = *this;
  job.slices = slice_plan(*this, placement);
  job.on_gpus = placement.on_gpus;
  job.logit_rows = placement.logit_rows;
  return job;
}

// Backward stops at the first layer of which nothing trains, with all before it.
std::vector<LayerSpec> Job::layers() const {
  const bool trains = phase == Phase::training;
  const bool only_adapters = config.lora.r && config.lora.modules_to_save.empty();
  const Index frozen = trains ? config.model.freeze_layers.value_or(only_adapters ? 0 : -1) : kAllLayers;
  std::vector<LayerSpec> layers = model->layers(config);
  for (Index depth = 0; LayerSpec & layer : layers) {
    layer.training = [this, depth](const ParameterSpec& spec) { return training_of(spec, *this, depth); };
    if (trains && config.lora.r) layer.adapters = adapter_rule(*model, config);
    layer.is_frozen = depth <= frozen && (!trains || &layer != &layers.back());
    layer.follows_frozen = depth++ <= frozen + 1;
  }
  return layers;
}

std::vector<std::vector<LayerSpec>> Job::chunks_of(int stage) const {
  const std::vector<LayerSpec> layers = this->layers();
  const std::vector<Range> cuts = cut_into_chunks(layers, Index{pipeline.stages} * pipeline.chunks);
  std::vector<std::vector<LayerSpec>> chunks;
  for (std::size_t i = stage; i < cuts.size(); i += pipeline.stages)
    chunks.emplace_back(layers.begin() + cuts[i].begin, layers.begin() + cuts[i].end);
  return chunks;
}

StageParameters Job::parameters() const {
  StageParameters stages(pipeline.stages);
  for (int stage = 0; stage < pipeline.stages; ++stage) {
    DryBackend backend;
    Context context(config.parallel, config.precision, Place(mesh, mesh.first_rank_of_stage(stage)), backend, {}, 0);
    for (const std::vector<LayerSpec>& layers : chunks_of(stage)) const ModelChunk chunk(context, layers, {});
    for (const Parameter& parameter : context.parameters.all()) stages[stage].push_back(parameter.spec);
  }
  return stages;
}

}  // namespace vit
