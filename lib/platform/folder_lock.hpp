#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <thread>

#include "lib/base/file.hpp"

namespace vit {

std::string host_name();

// Keeps other processes out of a folder, with a hidden file that exists for as long as the lock does. It is a lease:
// its holder touches the file every ten seconds, and another process takes over one that has gone untouched. A flock
// only shortens that wait, since a network file system may have none, keep it to one host, or never release a dead
// host's.
class FolderLock {
 public:
  // Its text names the holder's process and host.
  class Busy : public std::runtime_error {
   public:
    using std::runtime_error::runtime_error;
  };

  // Waits while it is unclear whether a holder is alive. Throws Busy if it is.
  explicit FolderLock(const std::string& folder);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

  // Throws if the lock has been taken over or removed. From any thread.
  void require_held() const;

 private:
  void acquire(const std::string& path, const std::string& boot);

  std::optional<File> file_;
  std::jthread heartbeat_;
};

}  // namespace vit
