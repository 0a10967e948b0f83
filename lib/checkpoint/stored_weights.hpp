#pragma once

#include <functional>
#include <memory>

#include "lib/checkpoint/hub_layout.hpp"
#include "lib/config/lora_config.hpp"
#include "lib/parallel/parameters.hpp"

namespace vit {

// The weights that a model starts from: those of a Hugging Face folder, or of a checkpoint.
class StoredWeights : public Interface {
 public:
  using NameFilter = std::function<bool(const std::string&)>;

  virtual std::string path() const = 0;

  // The number of elements of a parameter that is stored under its own name, or nothing if it is not there.
  virtual std::optional<Index> size(const std::string& name) const = 0;

  virtual bool holds(const ParameterSpec& spec) const { return size(spec.name).has_value(); }

  // Throws InputError unless these parameters are stored, and no tensor but theirs and those that `is_unused` accepts.
  virtual void expect(const StageParameters& stages, const NameFilter& is_unused) const = 0;

  virtual std::vector<float> read(const ParameterSpec& spec, Range rows, Range cols) = 0;  // that much, and no more
  std::vector<float> shard_of(const Parameter& parameter) {
    return read(parameter.spec, parameter.rows, parameter.cols);
  }
};

// How a family's tensors may be named in a Hugging Face folder.
struct TensorNames {
  std::string backbone;  // a prefix such as "vit.", which a model that was saved without a head lacks
  std::vector<std::pair<std::string, std::string>> respelled;  // parts of names, and their other spellings, in turn

  std::string respell(std::string name) const;
};

// A checkpoint gives the EMA of the weights, if it has one. With an adapter they are its base's, with what it has
// trained.
std::unique_ptr<StoredWeights> open_weights(const std::string& folder, const TensorNames& names,
                                            const std::optional<StoredAdapter>& adapter = {});

// PEFT may store a module that trains whole under two further names.
inline bool is_spare_copy(const std::string& tensor) {
  return tensor.find(".modules_to_save.") != std::string::npos || tensor.find(".original_module.") != std::string::npos;
}

// Those of an adapter alone.
std::unique_ptr<StoredWeights> open_adapter(const std::string& folder, const TensorNames& names);

}  // namespace vit
