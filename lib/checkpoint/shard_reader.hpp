#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "lib/checkpoint/part.hpp"
#include "lib/parallel/parameter_spec.hpp"
#include "lib/parallel/parameters.hpp"

namespace vit {

inline constexpr const char* kFrozenFolder = "frozen";  // in a checkpoint, and in the same format

// Reads any rectangle of a parameter from a checkpoint, whichever layout wrote it.
class ShardReader {
 public:
  ShardReader(std::string checkpoint, Manifest manifest);
  const Manifest& manifest() const { return manifest_; }
  const Manifest::Entry* find(const std::string& name) const;  // null unless it or its frozen weights have it
  const ShardReader* frozen() const { return frozen_.get(); }

  // Throws InputError if the values are missing or damaged.
  std::vector<float> read(const ParameterSpec& spec, Range shard_rows, Range shard_cols, const std::string& slot_name);

 private:
  PartReader& part(Index number);

  std::string checkpoint_;
  Manifest manifest_;
  std::unique_ptr<ShardReader> frozen_;
  std::map<Index, PartReader> parts_;
};

inline ReadShard weights_in(const std::shared_ptr<ShardReader>& reader) {
  return [reader](const Parameter& one) { return reader->read(one.spec, one.rows, one.cols, "weight"); };
}

}  // namespace vit
