#include "lib/models/vision/pretrained.hpp"

#include <fmt/format.h>

#include <cmath>

#include "lib/base/error.hpp"
#include "lib/base/text.hpp"
#include "lib/base/units.hpp"
#include "lib/config/run_files.hpp"
#include "lib/models/common/hub_json.hpp"
#include "lib/models/vision/layers.hpp"
#include "lib/models/vision/shape.hpp"

namespace vit {
namespace {

struct Tap {
  Index source;
  double weight;
};

// Keys' cubic convolution with a = -0.75, between centres and with the edges repeated, as in PyTorch's `interpolate`.
std::array<Tap, 4> bicubic_taps(Index target, Index targets, Index sources) {
  constexpr double a = -0.75;
  const double at =
      (static_cast<double>(target) + 0.5) * static_cast<double>(sources) / static_cast<double>(targets) - 0.5;
  Index source = static_cast<Index>(std::floor(at)) - 1;
  std::array<Tap, 4> taps{};
  for (Tap& tap : taps) {
    const double x = std::abs(at - static_cast<double>(source));
    tap = {std::clamp<Index>(source++, 0, sources - 1),
           x <= 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : a * (((x - 5) * x + 8) * x - 4)};
  }
  return taps;
}

class Pretrained {
 public:
  Pretrained(const Config& config, const StoredModel& from, const std::vector<std::string>& classes,
             const TensorNames& names, const StageParameters& stages, Phase phase)
      : config_(config), stored_(open_weights(from.folder, names, from.adapter)), grid_(stored_grid()) {
    if (phase == Phase::training || !stored_->size("classifier.weight"))
      why_new_head_ = head_mismatch(from.classes, classes);
    if (phase == Phase::evaluation && why_new_head_ && !config.embeddings) {
      throw InputError(stored_->path() +
                       ": this is a backbone with no classifier; train one, with it as model.init_from, or give "
                       "predict --embeddings");
    }
    check_tensors(stages);
  }

  std::vector<std::string> changes() const {
    std::vector<std::string> changes;
    if (why_new_head_) {
      changes.push_back(fmt::format("the head is replaced by a new one for {}, because {}",
                                    counted(config_.model.num_labels, "label"), *why_new_head_));
    }
    if (grid_ != grid_of(config_.model))
      changes.push_back(
          fmt::format("positions are interpolated from {0}x{0} to {1}x{1}", grid_, grid_of(config_.model)));
    return changes;
  }

  std::vector<float> read(const Parameter& parameter) const {
    if (parameter.spec.name == positions_name(config_) && grid_ != grid_of(config_.model))
      return interpolate_positions(parameter);
    if (why_new_head_ && parameter.spec.in_head) return std::vector<float>(parameter.value.size());
    return stored_->shard_of(parameter);
  }

 private:
  // A table that fits no grid is left for `check_tensors` to refuse.
  Index stored_grid() const {
    const Index tokens = stored_->size(positions_name(config_)).value_or(0) / config_.model.hidden_size;
    const Index grid = std::llround(std::sqrt(std::clamp<Index>(tokens - 1, 1, Index{1} << 24U)));
    return grid * grid + 1 == tokens ? grid : grid_of(config_.model);
  }

  ParameterSpec stored_positions(ParameterSpec spec) const {
    spec.hub.shape.at(1) = spec.rows.count = grid_ * grid_ + 1;
    return spec;
  }

  std::optional<std::string> head_mismatch(const std::vector<std::string>& names,
                                           const std::vector<std::string>& ours) const {
    const std::optional<Index> labels = stored_->size("classifier.bias");
    if (!labels && !stored_->size("classifier.weight")) return "the model has none";
    if (labels && *labels != config_.model.num_labels) return "the model's has " + format_count(*labels);
    const auto [theirs, own] = std::mismatch(names.begin(), names.end(), ours.begin(), ours.end());
    if (theirs == names.end() || own == ours.end()) return std::nullopt;
    return fmt::format(R"(label {} is "{}" in the model and "{}" in the data)", own - ours.begin(), printable(*theirs),
                       printable(*own));
  }

  // Every rank checks the whole model, so that all agree on what is wrong with it.
  void check_tensors(StageParameters stages) const {
    for (std::vector<ParameterSpec>& stage : stages) {
      std::erase_if(stage, [&](const ParameterSpec& spec) { return why_new_head_ && spec.in_head; });
      for (ParameterSpec& spec : stage) {
        if (spec.name == positions_name(config_)) spec = stored_positions(spec);
      }
    }
    const std::string& type = config_.model.type;
    stored_->expect(stages, [&](const std::string& name) {
      return name.starts_with(type + ".pooler.") || name == type + ".embeddings.mask_token" ||
             (why_new_head_ && name.starts_with("classifier."));
    });
  }

  std::vector<float> interpolate_positions(const Parameter& table) const {
    const Index grid = grid_of(config_.model);
    const Index features = table.cols.size();
    const std::vector<float> old = stored_->read(stored_positions(table.spec), {0, grid_ * grid_ + 1}, table.cols);
    std::vector<float> shard(table.value.size());
    for (Index token = table.rows.begin; token < table.rows.end; ++token) {
      const auto add = [&](Index source, double weight) {
        auto sum = shard.begin() + (token - table.rows.begin) * features;
        for (const float value : std::span(old).subspan(source * features, features))
          *sum++ += static_cast<float>(weight * value);
      };
      if (token == 0) {  // the class token is not on the grid
        add(0, 1);
        continue;
      }
      for (const Tap& y : bicubic_taps((token - 1) / grid, grid, grid_)) {
        for (const Tap& x : bicubic_taps((token - 1) % grid, grid, grid_))
          add(1 + y.source * grid_ + x.source, y.weight * x.weight);
      }
    }
    return shard;
  }

  const Config& config_;
  std::unique_ptr<StoredWeights> stored_;
  Index grid_;  // of the stored positions
  std::optional<std::string> why_new_head_;
};

}  // namespace

FirstWeights open_image_model(const Config& config, const StoredModel& from, const std::vector<std::string>& classes,
                              const TensorNames& names, Phase phase, const StageParameters& stages) {
  const auto model = std::make_shared<Pretrained>(config, from, classes, names, stages, phase);
  return {[model](const Parameter& parameter) { return model->read(parameter); }, model->changes()};
}

bool has_classifier(const StoredModel& model) {
  return open_weights(model.folder, {}, model.adapter)->size("classifier.weight").has_value();
}

bool has_sigmoid_scores(const Config& config) {
  const std::string path = config.model.init_from.value_or("") + "/" + kModelFile;
  return config.model.num_labels == 1 ||
         (stamp_of(path) &&
          read_hub_json(path).value("problem_type", nlohmann::json()) == "multi_label_classification");
}

}  // namespace vit
