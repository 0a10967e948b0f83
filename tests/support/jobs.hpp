#pragma once

#include <functional>

#include "lib/engine/worker.hpp"
#include "lib/models/model_folder.hpp"
#include "lib/models/registry.hpp"
#include "tests/support/helpers.hpp"

namespace vit::test {

// On the fewest ranks that the layout allows.
inline Job job_of(const std::string& words) { return make_job(config_of(words), std::nullopt); }

// All of `ranks` call this.
inline void open_data(Job& job, const World& ranks) {
  job.source = stored_model(job.config);
  job.data = job.task().open(job.config, {job.phase, job.source}, ranks);
  job.config = with_listing(job.config, job.data->listing());
}

// With its data open, as a launch needs it. All of `ranks` call this.
inline Job open_job(const std::string& words, const World& ranks) {
  Job job = make_job(config_of(words), ranks.size());
  open_data(job, ranks);
  return job;
}

// Visits the operations of one training step of `rank`, and computes none of them.
inline void for_each_operation(const Job& job, int rank, const std::function<void(const Op&)>& visit) {
  class Watched final : public Backend {
   public:
    explicit Watched(const std::function<void(const Op&)>& visit) : visit_(visit) {}

    std::string description() const override { return dry_.description(); }
    bool accelerates(Precision precision) const override { return dry_.accelerates(precision); }
    Buffer allocate(Index bytes) override { return dry_.allocate(bytes); }
    void run(const Op& op) override { visit_(op); }

   private:
    const std::function<void(const Op&)>& visit_;
    DryBackend dry_;
  };
  Watched backend(visit);
  Worker(job, rank, backend, {}, dry_run(job, rank).arenas).step({.size = job.config.train.batch_size}, 1, 0);
}

}  // namespace vit::test
