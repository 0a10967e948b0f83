// The file that one rank writes: its f32 values, and then a table with the checksum of each block of them. A reader
// checks the blocks that it needs, and leaves the others alone.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "lib/base/file.hpp"
#include "lib/checkpoint/manifest.hpp"

namespace vit {

inline constexpr Index kBlockValues = 16384;

std::string part_path(const std::string& checkpoint, Index part);

class PartWriter {
 public:
  explicit PartWriter(const std::string& path) : file_(File::create(path)) {}

  void append(std::span<const float> values);

  // Returns the table's checksum, once all is on the disk.
  Checksum finish();

 private:
  File file_;
  std::vector<float> block_;  // the last, until it is full
  std::vector<Checksum> table_;
};

// Throws InputError on any damage.
class PartReader {
 public:
  PartReader(const std::string& path, const Manifest::Part& part);

  void read(Index first, std::span<float> values);

 private:
  void load_block(Index number);

  File file_;
  Index values_;
  std::vector<Checksum> table_;
  std::vector<float> block_;
  Index loaded_ = -1;
};

}  // namespace vit
