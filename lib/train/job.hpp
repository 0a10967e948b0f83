#pragma once

#include <optional>

#include "lib/config/make_mesh.hpp"
#include "lib/data/dataset.hpp"
#include "lib/parallel/slices.hpp"
#include "lib/pipeline/schedule.hpp"

namespace vit {

// What all ranks agree to do, worked out with no MPI and no device.
struct Job {
  Job(Config settings, std::optional<int> ranks)
      : config(std::move(settings)),
        mesh(make_mesh(config, ranks)),
        pipeline{.stages = mesh.size(Axis::pp),
                 .chunks = static_cast<int>(config.parallel.virtual_pp_size),
                 // Microbatches beyond a replica's samples would always be empty.
                 .microbatches = static_cast<int>(std::min(config.parallel.num_microbatches,
                                                           ceil_div(config.train.batch_size, mesh.size(data_axes()))))},
        slices(config, mesh, pipeline.microbatches, {.on_gpus = config.device == Device::cuda}),
        training(training_schedule(config.parallel.pp_schedule, pipeline)),
        evaluation(evaluation_schedule(pipeline)) {}

  // The same job, once it is known where it runs.
  Job placed(const Placement& placement) const {
    Job job = *this;
    job.slices = {config, mesh, pipeline.microbatches, placement};
    return job;
  }

  Config config;
  Mesh mesh;
  PipelineShape pipeline;
  SlicePlan slices;
  Schedule training;
  Schedule evaluation;
  std::optional<Data> data;  // if it is open already; otherwise a launch opens it
};

}  // namespace vit
