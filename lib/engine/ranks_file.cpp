#include "lib/engine/ranks_file.hpp"

#include <nlohmann/json.hpp>

#include "lib/base/file.hpp"
#include "lib/comm/values.hpp"
#include "lib/config/run_files.hpp"
#include "lib/engine/summary.hpp"
#include "lib/platform/memory.hpp"

namespace vit {
namespace {

// From a dry run, because the latest step may have had an epoch's short batch.
nlohmann::ordered_json own_figures(const Job& job, int rank, Index host) {
  const Footprint footprint = dry_run(job, rank);
  nlohmann::ordered_json sent = nlohmann::ordered_json::object();
  for (const auto& [axes, bytes] : footprint.sent) {
    if (bytes > 0) sent[job.mesh.name(axes)] = bytes;
  }
  return {{"host", host},
          {"parameter_bytes", footprint.parameters},
          {"gradient_bytes", footprint.gradients},
          {"optimizer_bytes", footprint.optimizer},
          {"activation_bytes", footprint.activations},
          {"buffer_bytes", footprint.buffers},
          {"resident_bytes", peak_resident_bytes()},
          {"group_bytes", sent}};
}

}  // namespace

void write_ranks_file(const Job& job, const World& world, const Launch& launch, Index last_step) {
  const std::vector<std::string> ranks = joined_on_rank_0(
      world, [&] { return std::vector{own_figures(job, world.rank(), launch.hosts()[world.rank()]).dump()}; });
  if (world.rank() != 0) return;
  nlohmann::ordered_json json{{"last_step", last_step},
                              {"parameter_count", count_parameters(job)},
                              {"device", launch.device()},
                              {"tp_mode", job.mesh.size(tensor_axes()) > 1 ? job.mesh.mode().name : ""},
                              {"mesh", nlohmann::ordered_json::array()},
                              {"pipeline",
                               {{"schedule", job.config.show("parallel.pp_schedule")},
                                {"stages", job.pipeline.stages},
                                {"chunks", job.pipeline.chunks},
                                {"microbatches", job.pipeline.microbatches}}}};
  for (const Axis axis : job.mesh.used_axes())
    json["mesh"].push_back({{"axis", job.mesh.name(axis)}, {"size", job.mesh.size(axis)}});
  for (const std::string& figures : ranks) json["ranks"].push_back(nlohmann::ordered_json::parse(figures));
  replace_text(job.config.output.dir + "/" + kRanksFile, json.dump() + "\n");
}

}  // namespace vit
