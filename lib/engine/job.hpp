#pragma once

#include <optional>

#include "lib/config/make_mesh.hpp"
#include "lib/engine/model.hpp"
#include "lib/parallel/slices.hpp"
#include "lib/pipeline/schedule.hpp"

namespace vit {

// What all ranks agree to do, worked out with no MPI and no device.
struct Job {
  Job(const Model& family, Config settings, std::optional<int> ranks, Phase purpose = Phase::training);

  // The same job, once it is known where it runs.
  Job placed(const Placement& placement) const;

  const Task& task() const { return model->task(); }

  // All layers, and those of each chunk that a pipeline stage holds. They refer to this job.
  std::vector<LayerSpec> layers() const;
  std::vector<std::vector<LayerSpec>> chunks_of(int stage) const;

  // The parameters of each pipeline stage, without building them.
  StageParameters parameters() const;

  const Model* model;
  Config config;
  Phase phase;  // a job that only evaluates has no gradients and no optimizer, and keeps no activations
  Mesh mesh;
  PipelineShape pipeline;
  SlicePlan slices;
  bool on_gpus = config.device == Device::cuda;
  Index logit_rows = Placement{}.logit_rows;
  Schedule training;
  Schedule evaluation;
  StoredModel source;                // of the first weights
  std::shared_ptr<const Data> data;  // null if the job reads none
};

}  // namespace vit
