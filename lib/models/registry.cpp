#include "lib/models/registry.hpp"

#include <algorithm>

namespace vit {

#define FAMILY(name) const Model& name##_model();
#include "lib/models/families.def"
#undef FAMILY

namespace {

std::vector<const Model*> register_models() {
  const std::vector<const Model*> models{
#define FAMILY(name) &name##_model(),
#include "lib/models/families.def"
#undef FAMILY
  };
  std::vector<std::string> types;
  std::vector<Key> keys;
  for (const Model* model : models) {
    types.push_back(model->type());
    for (const Key& key : model->new_keys()) keys.push_back(key);
  }
  add_models(types, keys);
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

}  // namespace vit
