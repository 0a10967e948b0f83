// Files, with errors that name the path and the cause. Reading throws InputError, and writing std::runtime_error.
#pragma once

#include <string>
#include <string_view>

#include "kernels/range.hpp"

namespace vit {

class File {
 public:
  static File open(const std::string& path);
  static File create(const std::string& path);  // fails if it exists
  static File extend(const std::string& path);  // an existing one, to read and to append to

  File(File&& other) noexcept;
  File& operator=(File&& other) = delete;
  ~File();

  const std::string& path() const { return path_; }
  Index size() const;

  // Safe from several threads.
  void read(Index offset, void* bytes, Index count) const;
  void write(Index offset, const void* bytes, Index count);
  void append(std::string_view text);
  void truncate(Index size);
  void sync();

  // Exclusive among processes, until this one closes the file or dies.
  enum class Lock : std::uint8_t { taken, held_elsewhere, unsupported };
  Lock lock() const;

 private:
  File(std::string path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}

  std::string path_;
  int descriptor_;
  Index end_ = 0;  // of what was written
};

// Makes the creation, removal and renaming of its entries durable.
void sync_folder(const std::string& path);

void write_durably(const std::string& path, std::string_view text);  // fails if it exists

// Durably and in one step, so that a reader sees the old text or the new.
void replace_text(const std::string& path, std::string_view text);

// The whole of a file or a pipe.
std::string read_text(const std::string& path, Index most_bytes);

}  // namespace vit
