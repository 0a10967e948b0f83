#include "lib/models/common/causal_lm.hpp"

#include <fmt/format.h>
#include <filesystem>

#include "lib/base/file.hpp"
#include "lib/base/units.hpp"
#include "lib/checkpoint/stored_weights.hpp"
#include "lib/config/run_files.hpp"
#include "lib/data/tokens/task.hpp"
#include "lib/data/tokens/tokenizer.hpp"

namespace vit {
namespace {

constexpr const char* kHead = "lm_head.weight";

Index vocabulary(const Config& config) { return config.model.vocab_size.value_or(kByteVocabulary); }

}  // namespace

const Task& CausalLm::task() const { return next_token_prediction(); }

std::vector<std::string> CausalLm::language_keys() {
  return {"model.vocab_size",
          "model.max_position_embeddings",
          "model.tie_word_embeddings",
          "data.sequence_length",
          "data.val_fraction",
          "data.augment",
          "data.tokenizer",
          "data.token_bits"};
}

void CausalLm::complete_with(Config& config, const std::map<std::string, std::string>& defaults) const {
  std::vector<Setting> settings{{"data.augment", "the default", Setting::Form::list}};
  for (const auto& [key, value] : defaults)
    settings.push_back({"model." + key, "the default of " + type(), Setting::Form::scalar, {value}});
  settings.push_back({"model.tie_word_embeddings",
                      "the default of " + type(),
                      Setting::Form::scalar,
                      {ties_by_default() ? "true" : "false"}});
  if (!config.model.tie_word_embeddings)
    config.origins.erase("model.tie_word_embeddings");  // null asks for the default
  fill_in(config, settings);
  const std::string metric = config.train.metric_for_best_model.value_or("loss");
  if (metric != "loss" && metric != "accuracy")
    throw InputError(fmt::format("{}, but must be loss or accuracy when {}",
                                 config.quote("train.metric_for_best_model"), config.quote("model.type")));
  if (!config.data.augment.empty())
    throw InputError(
        fmt::format("{}, but must be empty when {}", config.quote("data.augment"), config.quote("model.type")));
  require_at_most(config, config.sequence_length(), "data.sequence_length", config.model.max_position_embeddings,
                  "model.max_position_embeddings");
}

void CausalLm::follow(Config& config, const HubSettings& found) {
  for (const char* key : {"model.vocab_size", "model.tie_word_embeddings"}) {
    if (config.show(key) == "null") config.origins.erase(key);
  }
  fill_in(config, found.settings);
}

TableSpec CausalLm::table(const Config& config, const std::string& name) {
  return {name, vocabulary(config), config.model.initializer_range, config.model.tie_word_embeddings == true};
}

std::vector<LayerSpec> CausalLm::layers(const Config& config) const {
  const TokenEmbeddingSpec first = embedding(config);
  const TokenHeadSpec last{first.stream, final_norm(config), first.table.tied ? first.table : table(config, kHead),
                           config.train.label_smoothing};
  const double head_cost =
      static_cast<double>(config.model.hidden_size * vocabulary(config)) / block(config, 0).multiplications();

  std::vector<LayerSpec> layers{{[first](Context& context) { return make_token_embedding(context, first); }}};
  for (Index number = 0; number < config.model.num_hidden_layers; ++number)
    layers.push_back(block_layer(block(config, number), number));
  layers.push_back({.make = [last](Context& context) { return make_token_head(context, last); }, .cost = head_cost});
  return layers;
}

std::string CausalLm::size_note(const Config& config) const {
  return fmt::format(", {} with a {}vocabulary of {}", type(), config.model.tie_word_embeddings == true ? "tied " : "",
                     format_count(vocabulary(config)));
}

std::vector<std::string> CausalLm::load_weights(const Config& config, const StoredModel& from,
                                                const Listing& /*listing*/, Use /*use*/, const StageParameters& stages,
                                                Parameters& parameters) const {
  const std::string& folder = from.folder;
  const std::unique_ptr<StoredWeights> weights = open_weights(folder, {backbone()});
  const nlohmann::json stored = read_hub_json(folder + "/" + kModelFile).value("tie_word_embeddings", nlohmann::json());
  const bool was_tied = stored.is_null() ? ties_by_default() : stored == true;
  if (!was_tied && config.model.tie_word_embeddings == true && weights->size(kHead)) {
    throw InputError(fmt::format("{}, which would discard the trained head of the model in {}",
                                 config.quote("model.tie_word_embeddings"), folder));
  }
  // Some tied models store their head all the same.
  weights->expect(stages, [&](const std::string& tensor) { return tensor == kHead || is_buffer(tensor); });
  for (const Parameter& parameter : parameters.all()) parameters.set(parameter, weights->shard_of(parameter));
  return {};
}

HubFiles CausalLm::hub_files(const Config& config, const StoredModel& from, const Listing& listing) const {
  // transformers' defaults are those of one published vocabulary, so a model without a source states that it has none.
  nlohmann::ordered_json json{{"bos_token_id", nullptr}, {"eos_token_id", nullptr}};
  const nlohmann::json stored = from.folder.empty() ? nlohmann::json() : read_hub_json(from.folder + "/" + kModelFile);
  for (const char* field : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (stored.contains(field)) json[field] = stored[field];
  }
  json.update(config_json(config));
  json.update({{"model_type", type()},
               {"vocab_size", vocabulary(config)},
               {"tie_word_embeddings", config.model.tie_word_embeddings == true},
               {"initializer_range", config.model.initializer_range}});
  HubFiles files =
      listing.tokenizer.empty() && !from.folder.empty() ? read_tokenizer_files(from.folder) : listing.tokenizer;
  files[kModelFile] = hub_json_text(json);
  const std::filesystem::path generation = std::filesystem::path(from.folder) / kGenerationFile;
  if (!from.folder.empty() && stamp_of(generation)) files[kGenerationFile] = hub_json_text(read_hub_json(generation));
  return files;
}

}  // namespace vit
