#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "lib/base/checksum.hpp"
#include "lib/base/error.hpp"
#include "lib/base/file.hpp"
#include "lib/comm/world.hpp"

namespace vit {

// Tells some files from any others. docs/checkpoints.md defines it.
struct Fingerprint {
  Index bytes = 0;
  Checksum content = 0;
  Checksum stamps = 0;  // of their names, sizes and times, while which the content need not be read again
};

// It is an IoError because it says nothing about what the file holds, so no rule for broken files applies to it.
class DataChanged : public IoError {
 public:
  using IoError::IoError;
};

// Files, with the sizes and times that they had when they were listed. A host may have its own copy of them.
class FileSet {
 public:
  using Visit = std::function<void(Index file, Index offset, std::string_view bytes)>;

  // All ranks call this with the same files in the same order, and each looks up its share of them.
  FileSet(std::vector<std::string> paths, const World& world);

  const std::vector<std::string>& paths() const { return paths_; }
  Index size_of(Index file) const { return sizes_[file]; }  // -1 if it is missing
  Index bytes() const { return bytes_; }

  // Throws DataChanged if the file has been written to or replaced. Call it after reading, from any thread.
  void require_unchanged(Index file, const File& opened) const;

  // All ranks call this, and share one read of the files. They read nothing if the sizes and times are those of
  // `earlier`, or after the first call. `visit` gets each block that this rank reads, on several threads.
  Fingerprint fingerprint(const World& world, Index threads, const Fingerprint& earlier = {},
                          const Visit& visit = {}) const;

  // Of a few of the files, as this rank sees them, so that a host with other files is noticed.
  Checksum sample() const;

 private:
  Checksum read_content(const World& world, Index threads, const Visit& visit) const;

  std::vector<std::string> paths_;
  std::chrono::system_clock::time_point listed_ = std::chrono::system_clock::now();
  std::vector<Index> sizes_;
  std::vector<Index> times_;
  Index bytes_ = 0;
  mutable std::optional<Checksum> content_;
};

}  // namespace vit
