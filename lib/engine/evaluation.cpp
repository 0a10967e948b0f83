#include "lib/engine/evaluation.hpp"

namespace vit {
namespace {

// Returns [samples, width] on rank 0. A rank's part is zero in the rows that others have, so the parts are added.
std::vector<float> gather_rows(const Job& job, const World& world, Layout (*layout_of)(const Place&),
                               const std::vector<float>& own, Index batch_size, Index width) {
  const Place last_stage(job.mesh, job.mesh.first_rank_of_stage(job.pipeline.stages - 1));
  const Layout layout = layout_of(last_stage);
  std::vector<float> all(world.rank() == 0 ? batch_size * width : 0);
  for (const int rank : last_stage.members(data_axes() + layout.row_axes() + layout.features)) {
    if (world.rank() != 0) {
      if (rank == world.rank()) world.send(0, own);
      continue;
    }
    const Place place(job.mesh, rank);
    const Range samples = place.shard({0, batch_size}, data_axes());
    const Range columns = place.shard({0, width}, layout.features);
    std::vector<float> part = rank == 0 ? own : std::vector<float>(samples.size() * columns.size());
    if (rank != 0) world.receive(rank, part);
    auto value = part.begin();
    for (Index sample = samples.begin; sample < samples.end; ++sample) {
      for (Index column = columns.begin; column < columns.end; ++column) all[sample * width + column] += *value++;
    }
  }
  return all;
}

}  // namespace

Totals evaluate(const Job& job, const World& world, Worker& worker, Loader& loader, Scorer& scorer,
                const StopCheck& stop) {
  const Index labels = job.task().batch_shape(job.config).logits;
  Index sample = 0;
  return worker.evaluate(loader, [&](const Batch& batch, const std::vector<float>& own) {
    const std::vector<float> all = labels > 0 ? gather_rows(job, world, logits_layout, own, batch.size, labels) : own;
    for (Index first = 0; first < std::ssize(all); first += labels)
      scorer.add(sample++, std::span(all).subspan(first, labels));
    if (job.config.embeddings) {
      const Index width = job.config.model.hidden_size;
      const std::vector<float> rows = gather_rows(job, world, residual_layout, worker.embeddings(), batch.size, width);
      for (Index first = 0; first < std::ssize(rows); first += width)
        scorer.add_embedding(std::span(rows).subspan(first, width));
    }
    return !stop || !stop();
  });
}

}  // namespace vit
