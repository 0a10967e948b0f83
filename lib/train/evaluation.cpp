#include "lib/train/evaluation.hpp"

namespace vit {
namespace {

// Returns [samples, labels] on rank 0. A rank's part is zero in the rows that others have, so the parts are added.
std::vector<float> gather_logits(const Job& job, const World& world, const std::vector<float>& own, Index batch_size) {
  const Place last_stage(job.mesh, job.mesh.first_rank_of_stage(job.pipeline.stages - 1));
  const Layout layout = logits_layout(last_stage);
  const Index labels = job.config.model.num_labels;
  std::vector<float> all(world.rank() == 0 ? batch_size * labels : 0);
  for (const int rank : last_stage.members(data_axes() + layout.row_axes() + layout.features)) {
    if (world.rank() != 0) {
      if (rank == world.rank()) world.send(0, own);
      continue;
    }
    const Place place(job.mesh, rank);
    const Range samples = place.shard({0, batch_size}, data_axes());
    const Range classes = place.shard({0, labels}, layout.features);
    std::vector<float> part = rank == 0 ? own : std::vector<float>(samples.size() * classes.size());
    if (rank != 0) world.receive(rank, part);
    auto value = part.begin();
    for (Index sample = samples.begin; sample < samples.end; ++sample) {
      for (Index label = classes.begin; label < classes.end; ++label) all[sample * labels + label] += *value++;
    }
  }
  return all;
}

}  // namespace

Totals evaluate_logits(const Job& job, const World& world, Worker& worker, Loader& loader, const LogitVisitor& visit,
                       const StopCheck& stop) {
  const Index labels = job.config.model.num_labels;
  Index image = 0;
  return worker.evaluate(loader, [&](const Batch& batch, const std::vector<float>& own) {
    const std::vector<float> all = gather_logits(job, world, own, batch.size);
    for (Index first = 0; first < std::ssize(all); first += labels)
      visit(image++, std::span(all).subspan(first, labels));
    return !stop || !stop();
  });
}

Score score(const Job& job, const World& world, Worker& worker, Loader& loader, const Dataset& dataset,
            const StopCheck& stop) {
  Score found;
  const auto count = [&](Index image, std::span<const float> logits) {
    ++found.confusion[{dataset.label(image), std::max_element(logits.begin(), logits.end()) - logits.begin()}];
  };
  found.totals = evaluate_logits(job, world, worker, loader, count, stop);
  return found;
}

}  // namespace vit
