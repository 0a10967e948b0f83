#include "lib/engine/evaluator.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "lib/base/json.hpp"
#include "lib/comm/values.hpp"
#include "lib/config/run_files.hpp"
#include "lib/engine/evaluation.hpp"
#include "lib/engine/interruption.hpp"

namespace vit {

Evaluator::Evaluator(Run& run) : run_(run), best_folder_(std::filesystem::path(run.config.output.dir) / kBestFolder) {
  if (metric_.empty() || (run.found.checkpoints.empty() && run.found.model_step == 0)) return;
  for (const Index step : made_on_rank_0(run.world, [&] { return run.folder->evaluations(); })) evaluated_.insert(step);
  std::tie(best_step_, best_score_) = made_on_rank_0(run.world, [&]() -> std::pair<Index, double> {
    constexpr Index kLargest = 4096;
    const std::string file = best_folder_ + "/" + kScoreFile;
    if (!stamp_of(file)) return {};
    nlohmann::json json = parse_json_object(read_text(file, kLargest), file);
    if (json["step"].is_number_unsigned() && json[metric_].is_number()) return {json["step"], json[metric_]};
    throw InputError(fmt::format("{}: it lacks the step or the {}; remove it to go on", file, metric_));
  });
}

const char* Evaluator::evaluate() {
  Context& context = run_.worker.context();
  const char* signal = nullptr;
  std::function<void()> end_batch;
  Index batches = 0;
  const auto stop = [&] {
    end_batch();
    signal = agree_on_stop(run_.world);
    if (signal == nullptr && ++batches < loader_.batches_per_epoch()) end_batch = let_signal_end_step(context);
    return signal != nullptr;
  };
  const std::unique_ptr<Scorer> scorer = run_.launch.data().scorer(run_.config);
  Totals totals;
  std::vector<WrittenSample> samples;
  const auto work = [&] {
    samples = writer_.write([&] { return (signal = agree_on_stop(run_.world)) != nullptr; });
    if (signal != nullptr) return;
    end_batch = let_signal_end_step(context);
    totals = vit::evaluate(run_.job, run_.world, run_.worker, loader_, *scorer, stop);
  };
  run_.step > 0 ? run_.worker.optimizer().with_ema(work) : work();  // the first step starts the EMA
  if (signal != nullptr && (std::isnan(totals.loss) || static_cast<Index>(totals.targets) < loader_.targets()))
    return signal;
  require_finite(totals, "evaluation's loss", run_.step, run_.job);
  EvalRecord record(run_.job.task(), run_.launch.listing().scored, totals, *scorer);
  record.samples = std::move(samples);
  if (!metric_.empty() && run_.step > 0) keep_if_best(record);
  const bool is_last = run_.step >= run_.last_step;
  if (run_.folder) run_.folder->record(run_.step, record, *scorer);
  if (run_.folder && is_last) run_.folder->sync();  // before the model says that the run has finished
  run_.console.say(
      fmt::format("epoch {}  step {}  {}", ceil_div(run_.step, run_.steps_per_epoch()), run_.step, record.text()));
  run_.warn_of_changed_files();
  return is_last ? nullptr : signal;
}

// Of equal scores the first counts.
void Evaluator::keep_if_best(const EvalRecord& record) {
  evaluated_.insert(run_.step);
  const double score = made_on_rank_0(run_.world, [&] {
    nlohmann::ordered_json fields;
    record.add_fields(fields);
    return fields.at(metric_).get<double>();
  });
  if (best_step_ > 0 && (metric_ == "loss" ? score >= best_score_ : score <= best_score_)) return;
  best_step_ = run_.step;
  best_score_ = score;
  HubFiles files = run_.hub_files();
  files[kScoreFile] = json_line({{"step", best_step_}, {metric_, score}}) + "\n";
  run_.export_adapter_as(kBestAdapterFolder);
  run_.export_to(best_folder_, files);
}

std::optional<std::string> Evaluator::best_model() const {
  if (best_step_ == 0) return std::nullopt;
  return fmt::format("the best model, of step {} with {} {:.4f}, is in {}", best_step_, metric_, best_score_,
                     best_folder_);
}

bool Evaluator::is_out_of_patience(Index step) const {
  const std::optional<Index>& patience = run_.config.train.early_stopping_patience;
  return patience && best_step_ > 0 && step > best_step_ &&
         std::distance(evaluated_.upper_bound(best_step_), evaluated_.upper_bound(step)) >= *patience;
}

}  // namespace vit
