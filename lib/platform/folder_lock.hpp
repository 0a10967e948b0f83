#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <thread>

#include "lib/base/file.hpp"

namespace vit {

std::string host_name();

// Keeps other processes out of a folder, with flock on a hidden file that exists for as long as the lock does.
// A network file system may never release the flock of a host that has died, so the lock is also a lease: its holder
// touches the file every ten seconds, and another host takes over a lock that has gone untouched for two minutes.
class FolderLock {
 public:
  // Its text names the holder's process and host.
  class Busy : public std::runtime_error {
   public:
    using std::runtime_error::runtime_error;
  };

  // Waits while it is unclear whether a holder on another host is alive. Throws Busy if it is.
  explicit FolderLock(const std::string& folder);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

  bool is_enforced() const { return enforced_; }  // false on a file system that has no locks

  // Throws if the lock has been taken over or removed. From any thread.
  void require_held() const;

 private:
  void acquire(const std::string& path, const std::string& boot);

  std::optional<File> file_;
  bool enforced_ = true;
  std::jthread heartbeat_;
};

}  // namespace vit
