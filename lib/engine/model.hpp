#pragma once

#include <nlohmann/json_fwd.hpp>

#include "lib/checkpoint/export.hpp"
#include "lib/checkpoint/stored_weights.hpp"
#include "lib/data/task.hpp"
#include "lib/nn/layer.hpp"

namespace vit {

// A run's start leaves out what seldom matters, and `describe` does not.
enum class Detail : std::uint8_t { brief, full };

inline constexpr const char* kHeadTensor = "lm_head.weight";  // a language model's, and the other name of a tied table

struct FirstWeights {
  ReadShard read;
  std::vector<std::string> changes;  // that the stored ones needed, in words for the log
};

// A family of models, such as the ViT. It has no state: a config gives the sizes. lib/models has the families.
class Model : public Interface {
 public:
  virtual std::string type() const = 0;  // its name in `model.type`
  virtual const Task& task() const = 0;

  // ---- Its config

  // The keys that it reads and that some family does not. A family refuses the keys that only others read.
  virtual std::vector<std::string> shared_keys() const = 0;

  // Gives the family's defaults to the keys that are still open. Throws InputError if the config is impossible.
  virtual void complete(Config& config) const = 0;

  // ---- Its layers

  virtual StreamShape stream(const Config& config) const = 0;

  // In order, from the embedding to the head. They refer to `config`.
  virtual std::vector<LayerSpec> layers(const Config& config) const = 0;

  virtual bool has_convolutions(const Config& /*config*/) const { return false; }  // so that a GPU needs cuDNN

  virtual Index expert_layers(const Config& /*config*/) const { return 0; }
  double balancing_factor(const Config& config) const {  // of each such layer's sum of f[e] P[e]
    return config.model.router_aux_loss_coef * static_cast<double>(config.model.num_experts) /
           static_cast<double>(expert_layers(config));
  }

  // What the start-up summary adds to the sizes that all families have, and to the mesh. Each starts with a comma.
  virtual std::string size_note(const Config& config) const = 0;
  virtual std::string layout_note(const Config& /*config*/, const Mesh& /*mesh*/, Detail /*detail*/) const {
    return "";
  }

  // ---- Its Hugging Face folder. Each parameter says where it lies in the tensors.

  virtual TensorNames tensor_names() const = 0;
  virtual const char* peft_task() const { return nullptr; }  // without one it is a classifier, whose head always trains
  virtual bool reads(const std::string& model_type) const { return model_type == type(); }

  // Sets the keys that are still open from the folder, whose config.json is `json`.
  virtual void read_config_of_folder(Config& config, const std::string& folder, const nlohmann::json& json) const = 0;

  // Throws InputError if they do not fit the model. The result refers to the config.
  virtual FirstWeights open_first_weights(const Config& config, const StoredModel& from, const Listing& listing,
                                          Phase phase, const StageParameters& stages) const = 0;

  // All but the weights. Rank 0 calls this once, and the run's record keeps them. Without data, the listing has only
  // the classes of `from`.
  virtual HubFiles hub_files(const Config& config, const StoredModel& from, const Listing& listing) const = 0;
  virtual std::optional<std::string> export_note(const Config& /*config*/) const { return std::nullopt; }
};

}  // namespace vit
