#pragma once

#include "lib/engine/model.hpp"
#include "lib/models/common/hub_json.hpp"
#include "lib/nn/block.hpp"
#include "lib/nn/token_layers.hpp"

namespace vit {

// What the families that predict the next token have in common.
class CausalLm : public Model {
 public:
  const Task& task() const final;
  StreamShape stream(const Config& config) const final { return {config.sequence_length(), config.model.hidden_size}; }
  const char* peft_task() const final { return "CAUSAL_LM"; }
  std::vector<LayerSpec> layers(const Config& config) const final;
  std::string size_note(const Config& config) const final;
  FirstWeights open_first_weights(const Config& config, const StoredModel& from, const Listing& listing, Phase phase,
                                  const StageParameters& stages) const final;
  HubFiles hub_files(const Config& config, const StoredModel& from, const Listing& listing) const final;

 protected:
  virtual TokenEmbeddingSpec embedding(const Config& config) const = 0;
  virtual BlockSpec block(const Config& config, Index number) const = 0;
  virtual NormSpec final_norm(const Config& config) const = 0;

  virtual bool ties_by_default() const = 0;
  virtual bool is_buffer(
      const std::string& tensor) const = 0;  // whether a file may hold it although it is no parameter
  virtual nlohmann::ordered_json config_json(const Config& config) const = 0;

  static std::vector<std::string> language_keys();  // the shared keys that all these families read
  static TableSpec table(const Config& config, const std::string& name);

  // Gives `defaults` to the keys that are still open, and checks what all these families need.
  void complete_with(Config& config, const std::map<std::string, std::string>& defaults) const;

  static void fill_in_from(Config& config, const HubSettings& found);  // applies the settings
};

const Model& gpt2_model();
std::vector<const Model*> decoder_models();  // Llama, and the families that vary it

}  // namespace vit
