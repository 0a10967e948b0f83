#include "lib/engine/stepper.hpp"

#include <fmt/format.h>

#include <bit>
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
  record.balance = balance();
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

// Each stage has its own layers' statistics. Numbers that are not negative compare as their bits do.
ExpertBalance Stepper::balance() const {
  const ModelConfig& model = run_.config.model;
  if (run_.job.model->expert_layers(run_.config) == 0) return {};
  const Parameters& parameters = run_.worker.context().parameters;
  std::vector<Index> bits(3 * model.num_hidden_layers, -1);
  for (const Parameter& one : parameters.all()) {
    if (!one.spec.training.is_statistic) continue;
    const std::vector<float> values = parameters.download(one.value);
    const auto [least, most] = std::ranges::minmax(std::span(values).first(model.num_experts));
    for (Index i = 3 * one.spec.block.value_or(0); const double value : {least, most, values.back()})
      bits[i++] = std::bit_cast<Index>(value);
  }
  run_.world.max(bits);
  const double mean = static_cast<double>(model.num_experts_per_tok) / static_cast<double>(model.num_experts);
  ExpertBalance balance;
  for (Index layer = 0; layer < model.num_hidden_layers; ++layer) {
    const auto value = [&](Index i) { return std::bit_cast<double>(bits[3 * layer + i]); };
    if (bits[3 * layer] < 0) continue;
    balance.loads.push_back({layer, value(0) / mean, value(1) / mean});
    balance.loss += run_.job.model->balancing_factor(run_.config) * value(2);
  }
  return balance;
}

// Stages have different groups, so ranks compare them by their axes, as the bits of an index.
void Stepper::add_traffic(StepRecord& record) const {
  const bool has_ep = run_.config.parallel.ep_size > 1;
  std::vector<Index> most(
      std::size_t{1} << (has_ep ? kAxisNames : kAxisCount));  // no axes, at index 0, stands for all groups together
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
    Axes axes = all_axes() + expert_data_axes();
    std::erase_if(axes, [&](Axis axis) { return (bits >> static_cast<unsigned>(axis) & 1U) == 0; });
    record.group_bytes[run_.job.mesh.name(axes)] = most[bits];
  }
}

}  // namespace vit
