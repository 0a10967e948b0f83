#include "lib/models/vit/pretrained.hpp"

#include <fmt/format.h>

#include <cmath>

#include "lib/base/error.hpp"
#include "lib/base/text.hpp"
#include "lib/base/units.hpp"
#include "lib/checkpoint/hub_weights.hpp"
#include "lib/config/run_files.hpp"
#include "lib/models/common/hub_json.hpp"
#include "lib/models/vit/hub_config.hpp"
#include "lib/models/vit/layers.hpp"
#include "lib/models/vit/shape.hpp"

namespace vit {
namespace {

constexpr std::string_view kHead = "classifier.";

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
  Pretrained(const Config& config, const std::string& folder, const StageParameters& stages, Use use)
      : config_(config), files_(folder, "vit."), grid_(stored_grid()) {
    if (use == Use::training) why_new_head_ = head_mismatch(label_names_in(read_hub_json(folder + "/" + kModelFile)));
    if (use == Use::evaluation && !files_.shape("classifier.weight")) {
      throw InputError(files_.path() +
                       ": this is a backbone with no classifier; train one, with it as model.init_from");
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
    if (parameter.spec.name == kPositionsName && grid_ != grid_of(config_.model))
      return interpolate_positions(parameter.rows, parameter.cols);
    if (why_new_head_ && parameter.spec.name.starts_with(kHead)) return std::vector<float>(parameter.value.size());
    return files_.read(parameter);
  }

 private:
  // A table that fits no grid is left for `check_tensors` to refuse.
  Index stored_grid() const {
    const Shape shape = files_.shape(kPositionsName).value_or(Shape{});
    const Index patches = shape.size() == 3 && shape[1] > 1 ? shape[1] - 1 : 1;
    const Index grid = std::llround(std::sqrt(patches));
    return shape.size() == 3 && grid * grid + 1 == shape[1] ? grid : grid_of(config_.model);
  }

  std::optional<std::string> head_mismatch(const std::vector<std::string>& names) const {
    const std::optional<Shape> bias = files_.shape("classifier.bias");
    if (!bias && !files_.shape("classifier.weight")) return "the model has none";
    if (bias && bias->size() == 1 && bias->front() != config_.model.num_labels)
      return "the model's has " + format_count(bias->front());
    const std::vector<std::string>& ours = config_.label_names;
    const auto [theirs, own] = std::mismatch(names.begin(), names.end(), ours.begin(), ours.end());
    if (theirs == names.end() || own == ours.end()) return std::nullopt;
    return fmt::format(R"(label {} is "{}" in the model and "{}" in the data)", own - ours.begin(), printable(*theirs),
                       printable(*own));
  }

  // Every rank checks the whole model, so that all agree on what is wrong with it.
  void check_tensors(const StageParameters& stages) const {
    const auto is_unused = [&](const std::string& name) {
      return name.starts_with("vit.pooler.") || name == "vit.embeddings.mask_token" ||
             (why_new_head_ && name.starts_with(kHead));
    };
    std::map<std::string, Shape> wanted = hub_tensors(stages);
    wanted.at(kPositionsName).at(1) = grid_ * grid_ + 1;
    std::erase_if(wanted, [&](const auto& tensor) { return is_unused(tensor.first); });
    files_.expect(wanted, is_unused);
  }

  std::vector<float> interpolate_positions(Range tokens, Range features) const {
    const Index grid = grid_of(config_.model);
    std::vector<float> shard(tokens.size() * features.size());
    std::vector<float> row(features.size());
    for (Index token = tokens.begin; token < tokens.end; ++token) {
      const auto add = [&](Index source, double weight) {
        files_.read(kPositionsName, source * config_.model.hidden_size + features.begin, row);
        auto sum = shard.begin() + (token - tokens.begin) * features.size();
        for (const float value : row) *sum++ += static_cast<float>(weight * value);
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
  HubWeights files_;
  Index grid_;  // of the stored positions
  std::optional<std::string> why_new_head_;
};

}  // namespace

std::vector<std::string> load_pretrained_vit(const Config& config, Use use, const StageParameters& stages,
                                             Parameters& parameters) {
  const Pretrained model(config, config.model.init_from.value(), stages, use);
  for (const Parameter& parameter : parameters.all()) parameters.set(parameter, model.read(parameter));
  return model.changes();
}

}  // namespace vit
