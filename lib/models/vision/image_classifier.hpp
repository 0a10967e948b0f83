#pragma once

#include "lib/checkpoint/stored_weights.hpp"
#include "lib/engine/model.hpp"
#include "lib/models/common/hub_json.hpp"
#include "lib/models/vision/layers.hpp"

namespace vit {

// What the image models share: patches and a class token, blocks, and a classifier. A family adds its block and its
// names.
class ImageClassifier : public Model {
 public:
  const Task& task() const final;
  std::vector<std::string> shared_keys() const override;
  void complete(Config& config) const override;

  StreamShape stream(const Config& config) const final;
  std::vector<LayerSpec> layers(const Config& config) const final;
  std::string size_note(const Config& config) const override;
  std::string layout_note(const Config& config, const Mesh& mesh, Detail detail) const final;

  TensorNames tensor_names() const override { return {type() + "."}; }
  FirstWeights open_first_weights(const Config& config, const StoredModel& from, const Listing& listing, Phase phase,
                                  const StageParameters& stages) const final;
  HubFiles hub_files(const Config& config, const StoredModel& from, const Listing& listing) const final;

 protected:
  virtual LayerSpec block(const Config& config, Index number) const = 0;
  virtual Pooling pooling() const = 0;
  virtual Index standard_patch_size() const = 0;  // of the presets, and of a config.json that gives none
  virtual nlohmann::ordered_json config_json(const Config& config) const = 0;  // the fields that are the family's own

  // With the names that the families share. `name` is the block's, with its dot.
  static AttentionSpec attention(const ModelConfig& model, const std::string& name, const std::string& norm);

  // Adds what all families' folders have to `found`, and sets the keys that are still open. A model that `interpolates`
  // its positions in transformers takes its image size from the processor.
  void fill_in_from(Config& config, HubSettings& found, const nlohmann::json& json, const std::string& processor_type,
                    bool interpolates) const;
};

const Model& vit_model();
const Model& dinov2_model();

}  // namespace vit
