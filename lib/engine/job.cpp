#include "lib/engine/job.hpp"

#include <cmath>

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
Training training_of(const ParameterSpec& spec, const Config& config, Index depth) {
  const OptimizerConfig& optimizer = config.optimizer;
  const Index blocks = config.model.num_hidden_layers;
  if (spec.in_head && !spec.tied) return {.lr_factor = optimizer.head_lr ? *optimizer.head_lr / optimizer.lr : 1};
  if (spec.tied) depth = 0;
  if (depth <= config.model.freeze_layers.value_or(-1)) return {.frozen = true};
  const bool suits_muon = spec.kind == ParameterSpec::Kind::matrix && (spec.block || optimizer.muon_convolutions);
  return {.lr_factor = std::pow(optimizer.layer_decay.value_or(1), blocks + 1 - depth),
          .muon = optimizer.name == OptimizerKind::muon && suits_muon};
}

// Backward stops at the first layer of which nothing trains, with all before it.
void set_training(std::vector<LayerSpec>& layers, const Config& config, Phase phase) {
  const Index frozen = phase == Phase::training ? config.model.freeze_layers.value_or(-1) : kAllLayers;
  for (Index depth = 0; LayerSpec & layer : layers) {
    layer.training = [&config, phase, depth](const ParameterSpec& spec) {
      return phase == Phase::training ? training_of(spec, config, depth) : Training{.frozen = true};
    };
    layer.is_frozen = depth <= frozen && (phase != Phase::training || &layer != &layers.back());
    layer.follows_frozen = depth++ <= frozen + 1;
  }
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

std::vector<std::vector<LayerSpec>> Job::chunks_of(int stage) const {
  std::vector<LayerSpec> layers = model->layers(config);
  set_training(layers, config, phase);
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
