#include "lib/engine/job.hpp"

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

}  // namespace

Job::Job(const Model& family, Config settings, std::optional<int> ranks, Use purpose)
    : model(&family),
      config(std::move(settings)),
      use(purpose),
      mesh(make_mesh(config, ranks)),
      pipeline(pipeline_shape(config, mesh)),
      slices(slice_plan(*this, {.on_gpus = config.device == Device::cuda})),
      training(training_schedule(config.parallel.pp_schedule, pipeline)),
      evaluation(evaluation_schedule(pipeline)) {}

Job Job::placed(const Placement& placement) const {
  Job job = *this;
  job.slices = slice_plan(*this, placement);
  return job;
}

std::vector<std::vector<LayerSpec>> Job::chunks_of(int stage) const {
  const std::vector<LayerSpec> layers = model->layers(config);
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
