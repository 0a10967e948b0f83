#include "lib/engine/checkpointer.hpp"

#include <fmt/format.h>

#include "lib/base/units.hpp"
#include "lib/checkpoint/write_plan.hpp"
#include "lib/config/run_files.hpp"

namespace vit {
namespace {

Saver make_saver(Run& run, const RunRecord& record) {
  std::vector<Tensor> tensors;
  for (const std::size_t i : parameters_to_write(run.plan, run.world.rank(), run.worker.context().parameters)) {
    for (const Slot& slot : run.worker.optimizer().slots()) {
      if (slot.shards[i].given()) tensors.push_back(slot.shards[i].reshaped(1, slot.shards[i].size()));
    }
  }
  HubFiles files = run.hub_files();
  files[kRecordFile] = record.to_json();
  return {run.config, run.world, run.launch.backend(), run.plan, tensors, files, [&run] { run.folder->sync(); }};
}

}  // namespace

Checkpointer::Checkpointer(Run& run, const RunRecord& record) : run_(run), saver_(make_saver(run, record)) {}

std::string Checkpointer::times() const {
  const auto& [steps, epochs, minutes, keep, buffer] = run_.config.checkpoint;
  std::string text = epochs == 1 ? "after each epoch" : "every " + counted(epochs, "epoch");
  if (run_.config.train.eval_every_steps && epochs == 1) text += ", and before each evaluation";
  if (steps) text += ", and every " + counted(*steps, "step");
  return minutes ? text + fmt::format(", and every {:g} min", *minutes) : text;
}

// Only steps overlap the writing, so the checkpoint before an evaluation is committed at once.
void Checkpointer::save_if_due(bool stopping) {
  const auto& [steps, epochs, minutes, keep, buffer] = run_.config.checkpoint;
  const bool at_once =
      stopping || run_.step % (epochs * run_.steps_per_epoch()) == 0 || (epochs == 1 && run_.is_time_to_evaluate());
  Index due =
      at_once || (steps && run_.step % *steps == 0) || (minutes && seconds_since(saved_) >= 60 * *minutes) ? 1 : 0;
  run_.world.max({&due, 1});
  if (due == 0) return saver_.advance();
  run_.warn_of_changed_files();
  save(at_once ? Saver::Pace::at_once : Saver::Pace::overlapped);
}

void Checkpointer::save(Saver::Pace pace) {
  if (std::exchange(saved_step_, run_.step) == run_.step) return saver_.finish();
  const LossScale& scale = run_.worker.loss_scale();
  saver_.save({run_.step, scale.value(), scale.calm_steps()}, pace);
  saved_ = Clock::now();
}

}  // namespace vit
