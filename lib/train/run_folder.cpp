#include "lib/train/run_folder.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "lib/checkpoint/export.hpp"
#include "lib/checkpoint/shelf.hpp"
#include "lib/config/model_folder.hpp"
#include "lib/config/run_files.hpp"
#include "lib/io/json.hpp"
#include "lib/train/resume.hpp"

namespace vit {
namespace {

namespace fs = std::filesystem;

constexpr const char* kEventFile = "events.out.tfevents.vit_train";

// Each number of a line becomes a curve, but for the counts that only go into another.
void add_event(EventFile& events, const nlohmann::ordered_json& line) {
  const std::string group = line["event"] == "eval" ? "test/" : "train/";
  EventFile::Scalars scalars;
  for (const auto& [name, value] : line.items()) {
    if (!value.is_number() || name == "step" || name == "correct" || name == "total") continue;
    if (name != "images") {
      scalars.emplace_back(group + name, value.get<double>());
    } else if (line.contains("seconds") && line["seconds"].is_number()) {
      scalars.emplace_back(group + "images_per_second", value.get<double>() / line["seconds"].get<double>());
    }
  }
  events.add(line["step"].get<Index>(), scalars);
}

template <class Work>
void with_folder(const Config& config, const Work& work) {
  try {
    work(fs::path(config.output.dir));
  } catch (const InputError&) {
    throw;
  } catch (const std::runtime_error& error) {
    throw InputError(fmt::format("{}, which cannot be written to: {}", config.quote("output.dir"), error.what()));
  }
}

}  // namespace

std::string RunFolder::model_path(const Config& config) { return fs::path(config.output.dir) / kModelFolder; }

RunFolder::RunFolder(const Config& config) : config_(config) {
  with_folder(config, [&](const fs::path& folder) {
    if (fs::exists(folder / kMetricsFile)) {
      metrics_.emplace(File::extend(folder / kMetricsFile));
      lock();
    }
    checkpoints_ = Shelf(folder).steps();
    model_step_ = exported_step(model_path(config));
    if (!checkpoints_.empty()) return;

    // A run that stopped before its first checkpoint may start again, but another may not take its place.
    const bool has_config = fs::exists(folder / kConfigFile);
    const bool has_steps = metrics_ && metrics_->size() > 0;
    const bool has_model = fs::exists(model_path(config));
    if (has_config && (has_steps || has_model)) require_same_run(config, folder / kConfigFile);
    if ((has_model && model_step_ == 0) || ((has_steps || has_model) && !has_config) || (has_config && !metrics_)) {
      throw InputError(fmt::format("{}, which already holds a run's files, and no checkpoint to continue from. {}",
                                   config.quote("output.dir"), kHowToStartAnew));
    }
  });
}

void RunFolder::lock() {
  const File::Lock lock = metrics_->lock();
  lockable_ = lock != File::Lock::unsupported;
  if (lock != File::Lock::held_elsewhere) return;
  throw InputError(
      fmt::format("{}, which is in use by another run. Wait for it to end, or give this one its own folder",
                  config_.quote("output.dir")));
}

bool RunFolder::begin(Index step) {
  bool evaluated = false;
  with_folder(config_, [&](const fs::path& folder) {
    const Shelf shelf(folder);
    fs::create_directories(folder);
    if (!metrics_) {
      metrics_.emplace(File::create(folder / kMetricsFile));  // of two runs that start together, this fails in one
      lock();
    }
    if (config_.checkpoint.keep > 0) fs::create_directories(shelf.folder());
    shelf.tidy(step);
    replace_text(folder / kConfigFile, config_.to_yaml());
    events_.emplace(folder / kEventFile);
    evaluated = forget_after(step);
  });
  return evaluated;
}

// The lines of later steps, and a last line that was cut short, are going to be written again.
bool RunFolder::forget_after(Index step) {
  std::ifstream lines(metrics_->path(), std::ios::binary);
  if (!lines) throw std::runtime_error(metrics_->path() + ": cannot read");
  Index read = 0;
  Index kept = 0;
  bool evaluated = false;
  for (std::string line; std::getline(lines, line) && !lines.eof();) {
    read += std::ssize(line) + 1;
    const auto json = nlohmann::ordered_json::parse(line, nullptr, false);
    if (!json.contains("step") || !json.contains("event")) continue;
    if (json["step"] > step) break;
    kept = read;
    if (json["step"].is_number_unsigned()) add_event(*events_, json);
    evaluated = json["step"] == step && json["event"] == "eval";
  }
  metrics_->truncate(kept);
  events_->cut();
  return evaluated;
}

void RunFolder::record(Index step, const Confusion& confusion) const {
  nlohmann::ordered_json json{{"step", step}, {"labels", all_label_names(config_)}};
  for (const auto& [labels, count] : confusion) json["cells"].push_back({labels.first, labels.second, count});
  replace_text(fs::path(config_.output.dir) / kConfusionFile, json_line(json) + "\n");
}

void RunFolder::record(const StepRecord& step) {
  nlohmann::ordered_json line{{"event", "step"},
                              {"step", step.step},
                              {"epoch", step.epoch},
                              {"loss", step.loss},
                              {"grad_norm", step.grad_norm},
                              {"lr", step.lr},
                              {"images", step.images},
                              {"seconds", step.seconds},
                              {"comm_bytes", step.comm_bytes},
                              {"group_bytes", step.group_bytes}};
  if (step.loss_scale) line["loss_scale"] = *step.loss_scale;
  metrics_->append(line.dump() + "\n");
  add_event(*events_, line);
}

void RunFolder::record(const EvalRecord& eval) {
  const nlohmann::ordered_json line{{"event", "eval"},         {"step", eval.step},   {"loss", eval.loss},
                                    {"correct", eval.correct}, {"total", eval.total}, {"accuracy", eval.accuracy()}};
  metrics_->append(line.dump() + "\n");
  add_event(*events_, line);
}

}  // namespace vit
