#include "lib/models/language/causal_lm.hpp"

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

Index vocabulary(const Config& config) { return config.model.vocab_size.value_or(kByteVocabulary); }

// Tokens that `stored` lacks start at the mean of its own, so that the model at first gives them little probability.
std::vector<float> read_table(StoredWeights& weights, const ParameterSpec& stored, const Parameter& table) {
  constexpr Index kAtOnce = 1024;
  const Range all{0, stored.rows.size()};
  std::vector<float> shard = weights.read(stored, all.overlap(table.rows), table.cols);
  if (table.rows.end <= all.end) return shard;
  std::vector<double> mean(table.cols.size());
  for (Index first = 0; first < all.end; first += kAtOnce) {
    for (std::size_t i = 0; const float value : weights.read(stored, all.overlap({first, first + kAtOnce}), table.cols))
      mean[i++ % mean.size()] += value / static_cast<double>(all.end);
  }
  while (std::ssize(shard) < table.value.size()) shard.insert(shard.end(), mean.begin(), mean.end());
  return shard;
}

// Generation stops at the token that ends the data's documents, and at those that the model knew before.
void add_special_tokens(const Tokenizer& tokenizer, Index vocabulary, nlohmann::ordered_json& json) {
  const Index start = tokenizer.special_token("bos_token").value_or(vocabulary);
  const Index end = tokenizer.special_token("eos_token").value_or(vocabulary);
  if (start < vocabulary && json["bos_token_id"].is_null()) json["bos_token_id"] = start;
  if (end >= vocabulary) return;
  nlohmann::ordered_json& ends = json["eos_token_id"];
  if (std::find(ends.begin(), ends.end(), end) != ends.end()) return;  // a number is a list of one to its iterators
  if (ends.is_null()) {
    ends = end;
    return;
  }
  if (!ends.is_array()) ends = nlohmann::ordered_json::array({ends});
  ends.push_back(end);
}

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
          "data.token_bits",
          "data.isolate_documents",
          "data.long_conversations",
          "train.sample_prompts",
          "train.sample_tokens"};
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

void CausalLm::fill_in_from(Config& config, const HubSettings& found) {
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
  const TokenHeadSpec last{first.stream, final_norm(config),
                           first.table.tied ? first.table : table(config, kHeadTensor), config.train.label_smoothing};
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

FirstWeights CausalLm::open_first_weights(const Config& config, const StoredModel& from, const Listing& /*listing*/,
                                          Phase phase, const StageParameters& stages) const {
  const std::shared_ptr<StoredWeights> weights = open_weights(from.folder, tensor_names(), from.adapter);
  const std::string base = from.adapter ? from.adapter->base : from.folder;
  const std::string table = embedding(config).table.name;
  const nlohmann::json tied = read_hub_json(base + "/" + kModelFile).value("tie_word_embeddings", nlohmann::json());
  const bool was_tied = tied.is_null() ? ties_by_default() : tied == true;
  const Index stored_size = weights->size(table).value_or(weights->size(kHeadTensor).value_or(0));
  const Index stored_tokens = stored_size / config.model.hidden_size;
  const bool grows = phase == Phase::training && stored_tokens > 0 && stored_tokens < vocabulary(config);

  // A tied table may be stored under either of its names.
  const auto is_table = [table](const ParameterSpec& spec) { return spec.name == table || spec.name == kHeadTensor; };
  const auto as_stored = [=](ParameterSpec spec) {
    if (is_table(spec) && grows) spec.rows = {stored_tokens};
    const std::string other = spec.name == kHeadTensor ? table : kHeadTensor;
    if (is_table(spec) && was_tied && !weights->size(spec.name) && weights->size(other)) spec.name = other;
    return spec;
  };
  StageParameters stored = stages;
  for (std::vector<ParameterSpec>& stage : stored) std::ranges::transform(stage, stage.begin(), as_stored);
  for (const std::vector<ParameterSpec>& stage : stages) {
    for (const ParameterSpec& spec : stage) {
      if (!grows || !config.lora.r || !is_table(spec) || !spec.training.frozen) continue;
      throw InputError(
          fmt::format("{}, so the model has new tokens, which an adapter cannot hold. Add {} to lora.modules_to_save",
                      config.quote("model.vocab_size"), spec.name.substr(0, spec.name.rfind('.'))));
    }
  }
  const bool has_both = config.model.tie_word_embeddings == true && weights->size(table) && weights->size(kHeadTensor);
  if (has_both) stored[0].emplace_back(*std::ranges::find_if(stored[0], is_table)).name = kHeadTensor;
  weights->expect(stored, [&](const std::string& tensor) { return is_buffer(tensor); });

  // If an adapter has a copy of a tied table for one of its uses, the other use has the base's.
  const std::shared_ptr<StoredWeights> untrained = from.adapter ? open_weights(base, tensor_names()) : weights;
  const auto read = [=, &config, head = stored[0].back()](const Parameter& parameter) {
    if (!is_table(parameter.spec)) return weights->shard_of(parameter);
    const ParameterSpec spec = as_stored(parameter.spec);
    std::vector<float> values = read_table(spec.name == parameter.spec.name ? *weights : *untrained, spec, parameter);
    if (!has_both || values == read_table(*weights, head, parameter)) return values;
    throw InputError(fmt::format("{}, which would discard the trained head of the model in {}; set it to false",
                                 config.quote("model.tie_word_embeddings"), weights->path()));
  };
  if (!grows) return {read};
  return {read,
          {fmt::format("with {} at the mean of the others", counted(vocabulary(config) - stored_tokens, "new token"))}};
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
  const bool takes_adapters =
      listing.tokenizer.empty() && from.adapter && Tokenizer::read(from.adapter->folder).exists();
  const Tokenizer tokenizer = listing.tokenizer.empty()
                                  ? Tokenizer::without_data(config, takes_adapters ? from.adapter->folder : from.folder)
                                  : Tokenizer(listing.tokenizer, config.data.path);
  HubFiles files = tokenizer.files();
  const auto add = [&](const char* name, nlohmann::ordered_json content) {
    add_special_tokens(tokenizer, vocabulary(config), content);
    files[name] = hub_json_text(content);
  };
  add(kModelFile, json);
  const std::filesystem::path generation = std::filesystem::path(from.folder) / kGenerationFile;
  if (!from.folder.empty() && stamp_of(generation)) add(kGenerationFile, read_hub_json(generation));
  return files;
}

}  // namespace vit
