#pragma once

#include <map>
#include <string>
#include <vector>

#include "lib/checkpoint/part.hpp"
#include "lib/parallel/parameter_spec.hpp"

namespace vit {

// Reads any rectangle of a parameter from a checkpoint, whichever layout wrote it.
class ShardReader {
 public:
  ShardReader(std::string checkpoint, const Manifest& manifest)
      : checkpoint_(std::move(checkpoint)), manifest_(manifest) {}

  // Throws InputError if the values are missing or damaged.
  std::vector<float> read(const ParameterSpec& spec, Range shard_rows, Range shard_cols, const std::string& slot_name);

 private:
  PartReader& part(Index number);

  std::string checkpoint_;
  const Manifest& manifest_;
  std::map<Index, PartReader> parts_;
};

}  // namespace vit
