#pragma once

#include <functional>

#include "lib/checkpoint/hub_layout.hpp"
#include "lib/parallel/parameters.hpp"

namespace vit {

// The weights of a Hugging Face folder. A folder that was saved from a model without a head lacks the prefix of the
// backbone's names, such as "vit.". Every name here is the whole model's, with that prefix.
class HubWeights {
 public:
  HubWeights(const std::string& folder, std::string backbone);

  const std::string& path() const { return files_.path(); }
  std::optional<Shape> shape(const std::string& name) const { return files_.shape(stored_name(name)); }

  // Throws InputError unless the folder has these tensors, and no others but those that `is_unused` accepts.
  void expect(const std::map<std::string, Shape>& tensors,
              const std::function<bool(const std::string&)>& is_unused) const;

  std::vector<float> read(const Parameter& parameter) const;  // this rank's shard, and no more
  void read(const std::string& name, Index first, std::span<float> values) const {
    files_.read(stored_name(name), first, values);
  }

 private:
  std::string stored_name(const std::string& name) const;

  SafetensorsFolder files_;
  std::string missing_prefix_;
};

}  // namespace vit
