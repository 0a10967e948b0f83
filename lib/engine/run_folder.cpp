#include "lib/engine/run_folder.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <utility>

#include "lib/base/json.hpp"
#include "lib/checkpoint/directory.hpp"
#include "lib/checkpoint/export.hpp"
#include "lib/checkpoint/safetensors.hpp"
#include "lib/config/run_files.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

constexpr const char* kEventFile = "events.out.tfevents.vit_train";

// Each number of a line becomes a curve, but for the counts that only go into another.
void add_event(EventFile& events, const nlohmann::ordered_json& line, const std::string& targets) {
  const std::string group = line["event"] == "eval" ? "test/" : "train/";
  EventFile::Scalars scalars;
  for (const auto& [name, value] : line.items()) {
    if (!value.is_number() || name == "step" || name == "correct" || name == "total") continue;
    if (name != targets) {
      scalars.emplace_back(group + name, value.get<double>());
    } else if (line.contains("seconds") && line["seconds"].is_number()) {
      scalars.emplace_back(group + targets + "_per_second", value.get<double>() / line["seconds"].get<double>());
    }
  }
  const nlohmann::ordered_json loads = line.value("expert_load", nlohmann::ordered_json::object());
  for (const auto& [layer, load] : loads.items()) {
    for (const char* end : {"least", "most"}) {
      if (load.contains(end) && load[end].is_number())
        scalars.emplace_back(fmt::format("expert_load/layer_{}/{}", layer, end), load[end].get<double>());
    }
  }
  EventFile::Texts texts;
  for (const auto& sample : line.value("samples", nlohmann::ordered_json::array())) {
    for (const char* part : {"prompt", "text"}) {
      if (sample.contains(part) && sample[part].is_string())
        texts.emplace_back(fmt::format("samples/{}/{}", texts.size() / 2, part), sample[part].get<std::string>());
    }
  }
  events.add(line["step"].get<Index>(), scalars, texts);
}

// Calls visit(a line's step, its fields, where it ends) for each whole line of metrics.jsonl.
template <class Visit>
void for_each_line(std::string_view text, const Visit& visit) {
  for (std::size_t begin = 0, end = 0; (end = text.find('\n', begin)) != std::string::npos; begin = end + 1) {
    const auto json = nlohmann::ordered_json::parse(text.substr(begin, end - begin), nullptr, false);
    if (json.contains("step") && json.contains("event") && json["step"].is_number_unsigned())
      visit(json["step"].get<Index>(), json, static_cast<Index>(end) + 1);
  }
}

// Adds the lines up to `step` to the events, and returns their length. The lines of later steps, and a last line that
// was cut short, are going to be written again.
Index replay(std::string_view text, Index step, const char* targets, EventFile& events, History& history) {
  Index kept = 0;
  for_each_line(text, [&](Index own_step, const nlohmann::ordered_json& line, Index end) {
    history.last_step = std::max(history.last_step, own_step);
    if (history.last_step > step || step == 0) return;
    kept = end;
    add_event(events, line, targets);
    history.steps += line["event"] == "step" ? 1 : 0;
    history.evaluated = own_step == step && line["event"] == "eval";
  });
  return kept;
}

template <class Work>
void with_folder(const Config& config, const Work& work) {
  try {
    work(fs::path(config.output.dir));
  } catch (const InputError&) {
    throw;
  } catch (const FolderLock::Busy& holder) {
    throw InputError(
        fmt::format("{}, which is in use by another run ({}). Wait for it to end, or give this one its own folder",
                    config.quote("output.dir"), holder.what()));
  } catch (const std::runtime_error& error) {
    throw InputError(fmt::format("{}, which cannot be written to: {}", config.quote("output.dir"), explain(error)));
  }
}

}  // namespace

std::string RunFolder::model_path(const Config& config) { return fs::path(config.output.dir) / kModelFolder; }

RunFolder::RunFolder(const Job& job, const std::optional<RunRecord>& earlier, bool overwrite)
    : config_(job.config),
      targets_(job.task().words().targets),
      hub_files_(earlier && !earlier->files.empty()
                     ? earlier->files
                     : job.model->hub_files(job.config, job.source, job.data->listing())),
      overwrite_(overwrite) {
  const Config& config = job.config;
  with_folder(config, [&](const fs::path& folder) {
    if (!fs::exists(folder)) return;
    lock();
    const fs::path model = model_path(config);
    if (fs::exists(model) && !fs::is_directory(model)) throw std::runtime_error(model.string() + " is not a folder");
    for (const char* name : {kModelFolder, kBestFolder, kAdapterFolder, kBestAdapterFolder})
      finish_export(folder / name);
    if (overwrite) {
      std::error_code ignored;
      const auto is_own = [&](const fs::path& source) {
        return fs::equivalent(source, model, ignored) || fs::equivalent(source, folder / kBestFolder, ignored) ||
               fs::equivalent(source.parent_path(), CheckpointDirectory(folder).folder(), ignored);
      };
      const bool has_adapter =
          config.lora.init_from && fs::equivalent(fs::path(*config.lora.init_from) / "..", folder, ignored);
      if (!has_adapter && (!config.model.init_from || !is_own(fs::canonical(*config.model.init_from, ignored)))) return;
      throw InputError(fmt::format("{}, which --overwrite would remove. Give the new run another output.dir",
                                   config.quote(has_adapter ? "lora.init_from" : "model.init_from")));
    }
    checkpoints_ = CheckpointDirectory(folder).steps();
    has_model_ = fs::exists(model / kModelFile) || fs::exists(model / kWeightsFile);
    model_step_ = inspect_export(model, hub_files_).step;
    if (checkpoints_.empty()) protect_files(earlier.has_value());
    if (!metrics_) return;
    lines_.resize(metrics_->size());
    metrics_->read(0, lines_.data(), std::ssize(lines_));
    for_each_line(lines_, [&](Index step, const nlohmann::ordered_json& line, Index /*end*/) {
      if (line["event"] == "eval") evaluations_.push_back(step);
    });
  });
}

void RunFolder::lock() {
  const fs::path folder = config_.output.dir;
  lock_.emplace(folder);
  if (fs::exists(folder / kMetricsFile)) metrics_.emplace(File::extend(folder / kMetricsFile));
}

// Without a checkpoint, what counts is a model, and files that only have the names of a run's.
void RunFolder::protect_files(bool has_record) const {
  const fs::path folder = config_.output.dir;
  const auto refuse = [&](const char* what) {
    throw InputError(fmt::format("{}, which already holds {}, and no checkpoint to continue from. {}",
                                 config_.quote("output.dir"), what, kHowToStartAnew));
  };
  const bool has_config = fs::exists(folder / kConfigFile);
  if (has_model_ && (!has_record || model_step_ == 0)) refuse("a model that is damaged or is not a run's");
  if (!has_model_ && config_.train.metric_for_best_model && fs::exists(folder / kBestFolder / kModelFile))
    refuse("a best model");
  if (!has_model_ && config_.lora.r && fs::exists(folder / kAdapterFolder / kAdapterFile)) refuse("an adapter");
  if (fs::exists(folder / kEventFile) || (has_config && metrics_)) return;
  if (has_config) refuse("a config.yaml that is not a run's");
  if (fs::exists(folder / kRecordFile) && !metrics_) refuse("a record.json that is not a run's");
  if (metrics_ && metrics_->size() > 0) refuse("a metrics.jsonl that is not a run's");
}

void RunFolder::create() {
  if (lock_) return;
  with_folder(config_, [&](const fs::path& folder) {
    fs::create_directories(folder);
    lock();
    if (metrics_) throw FolderLock::Busy("one that started at the same time");
  });
}

History RunFolder::begin(Index step, const RunRecord& record) {
  History history;
  with_folder(config_, [&](const fs::path& folder) {
    if (!metrics_) metrics_.emplace(File::create(folder / kMetricsFile));
    const Index kept = replay(std::exchange(lines_, {}), step, targets_, events_.emplace(folder / kEventFile), history);

    if (step == 0) remove_results();
    CheckpointDirectory(folder).tidy(step);
    replace_text(folder / kRecordFile, record.to_json());
    replace_text(folder / kConfigFile, config_.to_yaml());
    metrics_->truncate(kept);
    events_->cut();
  });
  return history;
}

void RunFolder::remove_results() const {
  const fs::path folder = config_.output.dir;
  if (overwrite_) {
    remove_model(model_path(config_));
    if (fs::exists(folder / kBestFolder / kScoreFile)) remove_model(folder / kBestFolder);
    for (const fs::path& adapter : {folder / kAdapterFolder, folder / kBestAdapterFolder}) {
      if (!fs::exists(folder / kRecordFile) || !fs::exists(adapter / kAdapterRecordFile)) continue;  // no run's here
      for (const char* name : {kAdapterFile, kAdapterWeightsFile, kAdapterRecordFile}) fs::remove(adapter / name);
      remove_model(adapter);
    }
    CheckpointDirectory(folder).clear();
  }
  for (const char* name : {kRanksFile, kConfusionFile, kTraceFile}) fs::remove(folder / name);
}

void RunFolder::sync() {
  lock_->require_held();
  metrics_->sync();
}

void RunFolder::record(const StepRecord& step) {
  lock_->require_held();
  nlohmann::ordered_json line{{"event", "step"},
                              {"step", step.step},
                              {"epoch", step.epoch},
                              {"loss", step.loss},
                              {"grad_norm", step.grad_norm},
                              {"lr", step.lr},
                              {targets_, step.targets},
                              {"seconds", step.seconds},
                              {"comm_bytes", step.comm_bytes},
                              {"group_bytes", step.group_bytes}};
  if (step.loss_scale) line["loss_scale"] = *step.loss_scale;
  if (!step.balance.loads.empty()) line["balancing_loss"] = step.balance.loss;
  for (const auto& [layer, least, most] : step.balance.loads)
    line["expert_load"][std::to_string(layer)] = {{"least", least}, {"most", most}};
  metrics_->append(line.dump() + "\n");
  add_event(*events_, line, targets_);
}

void RunFolder::record(Index step, const EvalRecord& eval, const Scorer& scorer) {
  lock_->require_held();
  scorer.save(config_.output.dir, step);  // before the line that marks the step as evaluated
  nlohmann::ordered_json line{{"event", "eval"}, {"step", step}};
  eval.add_fields(line);
  const std::string text = json_line(line);
  metrics_->append(text + "\n");
  add_event(*events_, nlohmann::ordered_json::parse(text), targets_);
}

}  // namespace vit
