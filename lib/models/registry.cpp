#include "lib/models/registry.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "lib/config/keys.hpp"
#include "lib/models/language/causal_lm.hpp"
#include "lib/models/vision/image_classifier.hpp"

namespace vit {

namespace {

std::vector<const Model*> register_models() {
  std::vector<const Model*> models{&vit_model(), &dinov2_model(), &gpt2_model()};
  std::ranges::copy(decoder_models(), std::back_inserter(models));
  std::vector<std::string> types;
  types.reserve(models.size());
  for (const Model* model : models) types.push_back(model->type());
  add_models(types);
  return models;
}

}  // namespace

const std::vector<const Model*>& all_models() {
  static const std::vector<const Model*> models = register_models();
  return models;
}

const Model& model_of(const Config& config) {
  return **std::ranges::find(all_models(), config.model.type, &Model::type);
}

// A run's config.yaml lists every key, so another family's key passes at its default.
void complete_model(Config& config) {
  const std::vector<std::string> own = model_of(config).shared_keys();
  for (const Model* other : all_models()) {
    for (const std::string& key : other->shared_keys()) {
      if (std::ranges::count(own, key) > 0 || config.show(key) == Config{}.show(key)) continue;
      throw InputError(fmt::format("{}, which is a key of {}, but {}", config.quote(key), other->type(),
                                   config.quote("model.type")));
    }
  }
  model_of(config).complete(config);
}

}  // namespace vit
