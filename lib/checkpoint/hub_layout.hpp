// Where a parameter's shard lies in the tensors of a Hugging Face folder.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "lib/checkpoint/safetensors.hpp"
#include "lib/parallel/parameter_spec.hpp"

namespace vit {

class HubMapping {
 public:
  // Elements that are consecutive both in the shard, taken in file order, and in one of the file's tensors.
  struct Run {
    const std::string* tensor;
    Index first;  // in that tensor
    Range in_shard;
  };

  explicit HubMapping(const ParameterSpec& spec);

  std::map<std::string, Shape> tensors() const;
  std::vector<Run> runs(Range rows, Range cols) const;  // valid as long as this mapping is
  std::vector<float> to_file_order(const std::vector<float>& shard, Range rows, Range cols) const;
  std::vector<float> from_file_order(const std::vector<float>& shard, Range rows, Range cols) const;

 private:
  const std::string& tensor_of(Index row, std::size_t part) const {
    return names_[row / rows_ * outputs_.size() + part];
  }

  HubLayout layout_;
  bool is_vector_;
  Index rows_;                      // of one expert, if there are several
  Index cycle_ = 0;                 // the columns of all parts together
  std::vector<std::string> names_;  // of the tensors, by expert and then by part
  std::vector<Index> outputs_;      // for each part, the parameter's columns that its tensor holds
};

// Every tensor of the whole model's file.
std::map<std::string, Shape> hub_tensors(const StageParameters& stages);

}  // namespace vit
