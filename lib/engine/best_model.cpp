#include "lib/engine/best_model.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "lib/base/file.hpp"
#include "lib/base/json.hpp"
#include "lib/config/run_files.hpp"

namespace vit {

BestModel::BestModel(const Config& config, const World& world, bool resumed, const std::vector<Index>& evaluations)
    : config_(config), world_(world), metric_(config.train.metric_for_best_model.value_or("")) {
  if (metric_.empty() || !resumed) return;
  evaluations_.insert(evaluations.begin(), evaluations.end());
  world.together([&] {
    const std::string file = path() + "/" + kScoreFile;
    if (world.rank() != 0 || !std::filesystem::exists(file)) return;
    constexpr Index kLargest = 4096;
    nlohmann::json json = parse_json_object(read_text(file, kLargest), file);
    if (!json["step"].is_number_unsigned() || !json[metric_].is_number())
      throw InputError(fmt::format("{}: it lacks the step or the {}; remove it to go on", file, metric_));
    step_ = json["step"];
    score_ = json[metric_];
  });
  world.max({&step_, 1});
}

std::string BestModel::path() const { return std::filesystem::path(config_.output.dir) / kBestFolder; }

bool BestModel::offer(Index step, const EvalRecord& record) {
  if (metric_.empty()) return false;
  Index is_better = 0;
  if (world_.rank() == 0) {
    nlohmann::ordered_json fields;
    record.add_fields(fields);
    evaluations_.insert(step);
    const double score = fields.at(metric_);
    is_better = step_ == 0 || (metric_ == "loss" ? score < score_ : score > score_) ? 1 : 0;
    if (is_better != 0) score_ = score;
  }
  world_.max({&is_better, 1});
  if (is_better != 0) step_ = step;
  return is_better != 0;
}

std::string BestModel::record_text() const { return json_line({{"step", step_}, {metric_, score_}}) + "\n"; }

std::string BestModel::text() const {
  return fmt::format("the best model, of step {} with {} {:.4f}, is in {}", step_, metric_, score_, path());
}

bool BestModel::is_out_of_patience(Index step) const {
  const std::optional<Index>& patience = config_.train.early_stopping_patience;
  if (!patience || step_ == 0 || step <= step_) return false;
  Index waited = std::distance(evaluations_.upper_bound(step_), evaluations_.upper_bound(step));
  world_.max({&waited, 1});
  return waited >= *patience;
}

}  // namespace vit
