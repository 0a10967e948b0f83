#include "lib/engine/stepper.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "lib/config/run_files.hpp"
#include "lib/engine/ranks_file.hpp"
#include "lib/optim/learning_rate.hpp"
#include "lib/profile/recording.hpp"

namespace vit {

const char* Stepper::step(Clock::time_point start) {
  if (const char* signal = run_.step > 0 ? wait_for_batch(run_.training, run_.world) : nullptr) return signal;
  Worker& worker = run_.worker;
  const Batch& batch = run_.training.get(run_.step);
  const Index step = run_.step + 1;
  StepRecord record{.step = step,
                    .epoch = ceil_div(step, run_.steps_per_epoch()),
                    .lr = learning_rate(run_.config, run_.steps_per_epoch(), step)};
  const LossScale scale = worker.loss_scale();
  const std::function<void()> before_update =
      run_.step > 0 && interruptible_ ? let_signal_end_step(worker.context()) : nullptr;
  Totals totals;
  profiled([&] { totals = worker.step(batch, step, record.lr, before_update, &run_.training); });
  if (const char* signal = before_update && std::isnan(totals.grad_squares) ? agree_on_stop(run_.world) : nullptr) {
    worker.loss_scale().restore(scale.value(), scale.calm_steps());
    return signal;
  }
  require_finite(totals, "loss", step, run_.job);
  run_.step = step;
  if (run_.config.precision == Precision::fp16) record.loss_scale = worker.loss_scale().value();
  record.targets = static_cast<Index>(totals.targets);
  record.loss = totals.loss / totals.targets;
  record.grad_norm = std::sqrt(totals.grad_squares);
  add_traffic(record);
  record.seconds = seconds_since(start);
  if (run_.folder) run_.folder->record(record);
  run_.console.progress(run_.job.task(), record, run_.last_step);
  if (++taken_ == 1 || step % run_.steps_per_epoch() == 0 || step == run_.last_step)
    write_ranks_file(run_.job, run_.world, run_.launch, run_.last_step);
  if (const auto line = data_wait_.note(run_.world, batch.seconds, record.seconds))
    run_.console.say(*line + run_.job.task().words().how_to_read_faster);
  report_profile();
  return nullptr;
}

// --profile records five steps, after two that fill caches and choose kernels.
void Stepper::profiled(const std::function<void()>& work) {
  Recorder* recorder = run_.launch.recorder();
  if (recorder == nullptr || profiled_ < 0 || (taken_ < 2 && run_.step + 1 < run_.last_step)) return work();
  if (profiled_++ == 0) {
    run_.world.run_or_fail_on_all_ranks([] {});  // so that the ranks' clocks start together
    recorder->restart();
  }
  recorder->set_recording(true);
  recorder->time({.kind = Span::Kind::step, .name = "step"}, work);
  recorder->set_recording(false);
}

void Stepper::report_profile() {
  if (profiled_ < (run_.step == run_.last_step ? 1 : 5)) return;
  profiled_ = -1;
  const Recording recording = collect(run_.world, run_.launch.recorder()->spans());
  run_.world.run_or_fail_on_all_ranks([&] {
    if (run_.world.rank() != 0) return;
    const std::filesystem::path path = std::filesystem::path(run_.config.output.dir) / kTraceFile;
    run_.console.say("\n" + profile_table(recording));
    std::filesystem::remove(path);
    File::create(path).append(profile_trace(recording));
    run_.console.say("Perfetto opens the trace in " + path.string() + "\n");
  });
}

// Stages have different groups, so ranks compare them by their axes, as the bits of an index.
void Stepper::add_traffic(StepRecord& record) const {
  std::array<Index, std::size_t{1} << kAxisCount> most{};  // no axes, at index 0, stands for all groups together
  for (const auto& [axes, bytes] : run_.worker.footprint().sent) {
    std::size_t bits = 0;
    for (const Axis axis : axes) bits |= 1U << static_cast<unsigned>(axis);
    most[bits] = bytes;
    most[0] += bytes;
  }
  run_.world.max(most);
  record.comm_bytes = most[0];
  for (std::size_t bits = 1; bits < most.size(); ++bits) {
    if (most[bits] == 0) continue;
    Axes axes = all_axes();
    std::erase_if(axes, [&](Axis axis) { return (bits >> static_cast<unsigned>(axis) & 1U) == 0; });
    record.group_bytes[run_.job.mesh.name(axes)] = most[bits];
  }
}

}  // namespace vit
