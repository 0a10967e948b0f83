#include "lib/platform/folder_lock.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <condition_variable>
#include <filesystem>
#include <mutex>

namespace vit {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::system_clock;

constexpr auto kHeartbeat = 10s;
constexpr auto kLease = 2min;
constexpr Index kLargestText = 4096;

}  // namespace

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// The file's first line identifies the holder's running kernel, and its second is for people.
FolderLock::FolderLock(const std::string& folder) {
  const std::string boot = read_text("/proc/sys/kernel/random/boot_id", kLargestText);
  acquire(folder + "/.lock", boot);
  file_->truncate(0);
  file_->append(fmt::format("{}process {} on {}", boot, getpid(), host_name()));
  file_->sync();
  heartbeat_ = std::jthread([this](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any sleeper;
    while (!sleeper.wait_for(lock, stop, kHeartbeat, [&] { return stop.stop_requested(); })) file_->touch();
  });
}

FolderLock::~FolderLock() {
  heartbeat_ = {};
  if (file_->is_at_its_path()) unlink(file_->path().c_str());
}

void FolderLock::acquire(const std::string& path, const std::string& boot) {
  const Clock::time_point start = Clock::now();
  for (std::optional<Clock::time_point> last_beat;;) {
    const File::Lock lock = file_.emplace(File::extend_or_create(path)).lock();
    enforced_ = lock != File::Lock::unsupported;
    if (lock != File::Lock::held_elsewhere && file_->is_at_its_path()) return;

    if (lock == File::Lock::held_elsewhere) {
      const Clock::time_point beat = file_->stamp().modified;
      std::string holder(std::min(file_->size(), kLargestText), ' ');
      file_->read(0, holder.data(), std::ssize(holder));
      if (holder.starts_with(boot) || beat != last_beat.value_or(beat))
        throw Busy(holder.substr(holder.find('\n') + 1));
      last_beat = beat;
      if (Clock::now() - std::min(beat, start) > kLease) {
        if (file_->is_at_its_path()) std::filesystem::remove(path);
        continue;
      }
    }
    if (Clock::now() - start > 2 * kLease) throw std::runtime_error(path + ": cannot lock");
    std::this_thread::sleep_for(200ms);
  }
}

void FolderLock::require_held() const {
  if (file_->is_at_its_path()) return;
  throw std::runtime_error(file_->path() +
                           ": this run's lock has been removed, or taken over while the run was suspended. Another run "
                           "may be using the folder, so this one stops");
}

}  // namespace vit
