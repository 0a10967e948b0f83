#include "lib/models/language/rope.hpp"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "lib/base/error.hpp"
#include "lib/base/text.hpp"

namespace vit {
namespace {

// What each kind of scaling reads besides its factor. Our keys have `rope_` before these names.
const std::map<std::string, std::vector<std::string>>& scaling_fields() {
  static const std::map<std::string, std::vector<std::string>> fields{
      {"linear", {}},
      {"llama3", {"low_freq_factor", "high_freq_factor", "original_max_position_embeddings"}},
      {"yarn", {"beta_fast", "beta_slow", "attention_factor", "truncate", "original_max_position_embeddings"}}};
  return fields;
}

double yarn_scale(double factor, double slope = 1) { return factor > 1 ? 0.1 * slope * std::log(factor) + 1 : 1; }

// The share of a pair's frequency that is not slowed. Llama 3 and YaRN spare the pairs that turn many times over the
// original context. One blends by the number of turns, and the other by the number of the pair.
double unslowed_share(const ModelConfig& model, double dim, double pair, double frequency) {
  if (model.rope_type == "linear") return 0;
  const double turns_of_first =
      static_cast<double>(model.rope_original_max_position_embeddings) / (2 * std::numbers::pi);
  if (model.rope_type == "llama3") {
    return std::clamp((turns_of_first * frequency - model.rope_low_freq_factor) /
                          (model.rope_high_freq_factor - model.rope_low_freq_factor),
                      0.0, 1.0);
  }
  const auto pair_with = [&](double turns) {
    return dim / 2 * std::log(turns_of_first / turns) / std::log(model.rope_theta);
  };
  const double fast = pair_with(model.rope_beta_fast);
  const double slow = pair_with(model.rope_beta_slow);
  const double low = std::max(model.rope_truncate ? std::floor(fast) : fast, 0.0);
  const double high = std::min(model.rope_truncate ? std::ceil(slow) : slow, dim - 1);
  return 1 - std::clamp((pair - low) / (high == low ? 0.001 : high - low), 0.0, 1.0);
}

}  // namespace

std::vector<std::string> rope_keys() {
  std::vector<std::string> keys{"model.rope_theta", "model.rope_type", "model.rope_factor"};
  for (const auto& [kind, fields] : scaling_fields()) {
    for (const std::string& field : fields) keys.push_back("model.rope_" + field);
  }
  return keys;
}

void check_rope(Config& config) {
  const ModelConfig& model = config.model;
  if (model.rope_low_freq_factor >= model.rope_high_freq_factor) {
    throw InputError(fmt::format("{}, but must be lower when {}", config.quote("model.rope_low_freq_factor"),
                                 config.quote("model.rope_high_freq_factor")));
  }
  std::set<std::string> all;
  for (const auto& [kind, fields] : scaling_fields()) all.insert(fields.begin(), fields.end());
  for (const std::string& field : all) {
    const bool is_read = std::ranges::count(scaling_fields().at(model.rope_type), field) > 0;
    warn_unless_used(config, is_read && (model.rope_factor != 1 || field == "attention_factor"),
                     ("model.rope_" + field).c_str(), is_read ? "model.rope_factor" : "model.rope_type");
  }
}

std::vector<double> rope_frequencies(const ModelConfig& model, Index head_dim) {
  const auto dim = static_cast<double>(head_dim);
  std::vector<double> frequencies;
  for (Index pair = 0; 2 * pair < head_dim; ++pair) {
    const double frequency = std::pow(model.rope_theta, -2 * static_cast<double>(pair) / dim);
    const double kept = unslowed_share(model, dim, static_cast<double>(pair), frequency);
    frequencies.push_back(frequency * (kept + (1 - kept) / model.rope_factor));
  }
  return frequencies;
}

double rope_scale(const ModelConfig& model) {
  return model.rope_type == "yarn" ? model.rope_attention_factor.value_or(yarn_scale(model.rope_factor)) : 1;
}

// Published files have rope_theta and rope_scaling, and transformers 5 writes both into rope_parameters.
void take_rope(const nlohmann::json& json, HubSettings& found) {
  nlohmann::json rope = nlohmann::json::object();
  for (const char* field : {"rope_theta", "partial_rotary_factor"}) {
    if (json.contains(field)) rope[field] = json[field];
  }
  for (const char* field : {"rope_parameters", "rope_scaling"}) {
    if (!json.contains(field) || json[field].is_null()) continue;
    if (!json[field].is_object()) throw InputError(fmt::format("{}: {} must be an object", found.path(), field));
    rope.update(json[field]);
  }
  if (json.value("rope_parameters", nlohmann::json()).is_object() &&
      json.value("rope_scaling", nlohmann::json()).is_object() && json["rope_parameters"] != json["rope_scaling"])
    throw InputError(
        found.path() +
        ": with rope_scaling, transformers ignores rope_parameters. Move the scaling into rope_parameters");
  for (const auto& item : rope.items()) {
    if (item.value().is_structured())
      throw InputError(
          fmt::format("{}: the rotary embedding's {} is not supported", found.path(), printable(item.key())));
  }
  if (rope.contains("rope_theta")) found.set("rope_theta", rope["rope_theta"]);
  if (rope.value("partial_rotary_factor", nlohmann::json(1)) != 1)
    throw InputError(found.path() + ": partial_rotary_factor must be 1");
  const std::string kind = text_of(rope.value("rope_type", rope.value("type", nlohmann::json("default"))));
  if (kind == "default") return;
  if (!scaling_fields().contains(kind))
    throw InputError(
        fmt::format("{}: rope_type must be default, linear, llama3 or yarn, and is {}", found.path(), printable(kind)));
  found.set("rope_type", kind);
  if (json.contains("original_max_position_embeddings"))
    rope["original_max_position_embeddings"] = json["original_max_position_embeddings"];
  if (kind == "yarn") rope.emplace("original_max_position_embeddings", json.at("max_position_embeddings"));
  const auto number = [&](const char* field) { return rope[field].is_number() ? rope[field].get<double>() : 0; };
  if (rope["attention_factor"].is_null() && number("mscale") != 0 && number("mscale_all_dim") != 0)
    rope["attention_factor"] =
        yarn_scale(number("factor"), number("mscale")) / yarn_scale(number("factor"), number("mscale_all_dim"));
  std::vector<std::string> fields = scaling_fields().at(kind);
  fields.insert(fields.begin(), "factor");
  for (const std::string& field : fields) {
    if (!rope[field].is_null()) {
      found.set("rope_" + field, rope[field]);
    } else if (kind != "yarn" || field == "factor") {
      throw InputError(fmt::format("{}: the {} scaling lacks {}", found.path(), kind, field));
    }
  }
}

void add_rope(const ModelConfig& model, nlohmann::ordered_json& json) {
  json["rope_theta"] = model.rope_theta;
  if (model.rope_factor == 1 && rope_scale(model) == 1) return;
  const nlohmann::ordered_json all{{"low_freq_factor", model.rope_low_freq_factor},
                                   {"high_freq_factor", model.rope_high_freq_factor},
                                   {"beta_fast", model.rope_beta_fast},
                                   {"beta_slow", model.rope_beta_slow},
                                   {"attention_factor", rope_scale(model)},
                                   {"truncate", model.rope_truncate},
                                   {"original_max_position_embeddings", model.rope_original_max_position_embeddings}};
  json["rope_scaling"] = {{"rope_type", model.rope_type}, {"factor", model.rope_factor}};
  for (const std::string& field : scaling_fields().at(model.rope_type)) json["rope_scaling"][field] = all[field];
}

}  // namespace vit
