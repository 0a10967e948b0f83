// Files, with errors that name the path and the cause. Reading throws InputError, which is an IoError unless the file
// is missing or has the wrong size or type. Writing throws std::runtime_error.
#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "kernels/range.hpp"

namespace vit {

// What changes when a file is written to.
struct FileStamp {
  Index size = 0;
  std::chrono::system_clock::time_point modified;
  std::chrono::system_clock::time_point touched;  // in any way, as by a copy that keeps `modified`

  bool operator==(const FileStamp& other) const { return size == other.size && modified == other.modified; }
};

std::optional<FileStamp> stamp_of(const std::string& path);  // nothing if the file cannot be reached

class File {
 public:
  static File open(const std::string& path);
  static File create(const std::string& path);  // fails if it exists
  static std::optional<File> create_unless_there(const std::string& path);
  static File extend(const std::string& path);  // an existing one, to read and to append to
  static File extend_or_create(const std::string& path);
  // It has no name in any folder, so it goes with the last process that has it open.
  static File create_in_memory();

  File(File&& other) noexcept;
  File& operator=(File&& other) = delete;
  ~File();

  const std::string& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  FileStamp stamp() const;
  Index size() const { return stamp().size; }
  bool is_at_its_path() const;  // false once it has been removed or replaced

  // Safe from several threads.
  void read(Index offset, void* bytes, Index count) const;
  void write(Index offset, const void* bytes, Index count);
  void append(std::string_view text);
  void truncate(Index size);
  void sync();
  void touch() const;  // if it can

  // Exclusive among processes, until this one closes the file or dies.
  enum class Lock : std::uint8_t { taken, held_elsewhere, unsupported };
  Lock lock() const;

 private:
  File(std::string path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}
  static File extend(const std::string& path, int flags);

  std::string path_;
  int descriptor_;
  Index end_ = 0;  // of what was written
};

// Makes the creation, removal and renaming of its entries durable.
void sync_folder(const std::string& path);

void write_durably(const std::string& path, std::string_view text);  // fails if it exists

// Likewise, by their names in `folder`, which may have folders in them.
void write_files(const std::string& folder, const std::map<std::string, std::string>& texts);

// Durably and in one step, so that a reader sees the old text or the new.
void replace_text(const std::string& path, std::string_view text);

// Puts the folder `from` in the place of `to`, which is then at `from` if it existed. That is one move, unless the file
// system cannot swap two names: `to` then waits at `aside` for a moment.
void swap_folders(const std::string& from, const std::string& to, const std::string& aside);

// So that a file that is opened later cannot take the place of a closed stdin, stdout or stderr.
void reserve_standard_streams();

// The whole of a file or a pipe.
std::string read_text(const std::string& path, Index most_bytes);

}  // namespace vit
