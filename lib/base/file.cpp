#include "lib/base/file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <system_error>
#include <utility>

#include "lib/base/error.hpp"

namespace vit {
namespace {

std::string failure(const std::string& path, const char* action) {
  const int cause = errno;
  return path + ": cannot " + action + ": " + std::generic_category().message(cause);
}

[[noreturn]] void fail_to_read(const std::string& path, const char* action) {
  if (errno == ENOENT || errno == ENOTDIR || errno == EISDIR) throw InputError(failure(path, action));
  throw IoError(failure(path, action));
}

FileStamp to_stamp(const struct stat& status) {
  using namespace std::chrono;
  const auto time = [](timespec at) { return system_clock::time_point(seconds(at.tv_sec) + nanoseconds(at.tv_nsec)); };
  return {status.st_size, time(status.st_mtim), time(status.st_ctim)};
}

}  // namespace

std::optional<FileStamp> stamp_of(const std::string& path) {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 ? std::optional(to_stamp(status)) : std::nullopt;
}

File File::open(const std::string& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // a pipe must not hang the job
  if (descriptor < 0) fail_to_read(path, "open");
  File file(path, descriptor);
  struct stat status {};
  if (fstat(descriptor, &status) != 0) fail_to_read(path, "read");
  if (!S_ISREG(status.st_mode)) throw InputError(path + ": this is not a file");
  return file;
}

File File::create(const std::string& path) {
  std::optional<File> file = create_unless_there(path);
  if (!file) throw std::runtime_error(failure(path, "create"));
  return std::move(*file);
}

std::optional<File> File::create_unless_there(const std::string& path) {
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0 && errno == EEXIST) return std::nullopt;
  if (descriptor < 0) throw std::runtime_error(failure(path, "create"));
  return File(path, descriptor);
}

File File::create_in_memory() {
  const int descriptor = memfd_create("vit_train", MFD_CLOEXEC);
  if (descriptor < 0) throw std::system_error(errno, std::generic_category(), "cannot keep data in memory");
  return {"a file in memory", descriptor};
}

File File::extend(const std::string& path) { return extend(path, 0); }
File File::extend_or_create(const std::string& path) { return extend(path, O_CREAT); }

File File::extend(const std::string& path, int flags) {
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CLOEXEC | flags, 0666);
  if (descriptor < 0) throw std::runtime_error(failure(path, "write"));
  File file(path, descriptor);
  file.end_ = file.size();
  return file;
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)), end_(other.end_) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

FileStamp File::stamp() const {
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) fail_to_read(path_, "read");
  return to_stamp(status);
}

bool File::is_at_its_path() const {
  struct stat own {};
  struct stat named {};
  return fstat(descriptor_, &own) == 0 && stat(path_.c_str(), &named) == 0 && own.st_ino == named.st_ino &&
         own.st_dev == named.st_dev;
}

void File::read(Index offset, void* bytes, Index count) const {
  for (Index done = 0; done < count;) {
    const Index got = pread(descriptor_, static_cast<char*>(bytes) + done, count - done, offset + done);
    if (got < 0 && errno != EINTR) fail_to_read(path_, "read");
    if (got == 0) throw InputError(path_ + ": the file is cut short, before byte " + std::to_string(offset + count));
    done += std::max<Index>(got, 0);
  }
}

void File::write(Index offset, const void* bytes, Index count) {
  for (Index done = 0; done < count;) {
    const Index put = pwrite(descriptor_, static_cast<const char*>(bytes) + done, count - done, offset + done);
    if (put < 0 && errno != EINTR) throw std::runtime_error(failure(path_, "write"));
    done += std::max<Index>(put, 0);
  }
  end_ = std::max(end_, offset + count);
}

void File::append(std::string_view text) { write(end_, text.data(), static_cast<Index>(text.size())); }

void File::truncate(Index size) {
  if (ftruncate(descriptor_, size) != 0) throw std::runtime_error(failure(path_, "write"));
  end_ = size;
}

File::Lock File::lock() const {
  if (flock(descriptor_, LOCK_EX | LOCK_NB) == 0) return Lock::taken;
  return errno == EWOULDBLOCK ? Lock::held_elsewhere : Lock::unsupported;
}

void File::sync() {
  if (fsync(descriptor_) != 0) throw std::runtime_error(failure(path_, "write"));
}

void File::touch() const { futimens(descriptor_, nullptr); }

void sync_folder(const std::string& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) throw std::runtime_error(failure(path, "open"));
  const bool failed = fsync(descriptor) != 0 && errno != EINVAL;  // some file systems have no such thing
  const std::string problem = failure(path, "write");
  close(descriptor);
  if (failed) throw std::runtime_error(problem);
}

void write_durably(const std::string& path, std::string_view text) {
  File file = File::create(path);
  file.append(text);
  file.sync();
}

void write_files(const std::string& folder, const std::map<std::string, std::string>& texts) {
  for (const auto& [name, text] : texts) {
    const std::filesystem::path path = std::filesystem::path(folder) / name;
    std::filesystem::create_directories(path.parent_path());
    write_durably(path, text);
    if (name.find('/') != std::string::npos) sync_folder(path.parent_path());
  }
}

void replace_text(const std::string& path, std::string_view text) {
  const std::string partial = path + ".partial";
  std::filesystem::remove(partial);
  write_durably(partial, text);
  std::filesystem::rename(partial, path);
  sync_folder(std::filesystem::absolute(path).parent_path());
}

void swap_folders(const std::string& from, const std::string& to, const std::string& aside) {
  namespace fs = std::filesystem;
  if (!fs::exists(to)) {
    fs::rename(from, to);
  } else if (renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_EXCHANGE) != 0) {
    fs::remove_all(aside);
    fs::rename(to, aside);
    fs::rename(from, to);
    fs::rename(aside, from);
  }
  sync_folder(fs::absolute(to).parent_path());
}

void reserve_standard_streams() {
  int descriptor = 0;
  while (descriptor >= 0 && descriptor <= STDERR_FILENO) descriptor = ::open("/dev/null", O_RDONLY);
  close(descriptor);
}

std::string read_text(const std::string& path, Index most_bytes) {
  std::ifstream stream(path, std::ios::binary);
  if (!stream) fail_to_read(path, "open");
  std::string text;
  std::array<char, 65536> block{};
  while (stream) {
    text.append(block.data(), stream.read(block.data(), block.size()).gcount());
    if (std::ssize(text) > most_bytes)
      throw InputError(path + ": the file is over the limit of " + std::to_string(most_bytes) + " bytes");
  }
  if (stream.bad()) fail_to_read(path, "read");
  return text;
}

}  // namespace vit
