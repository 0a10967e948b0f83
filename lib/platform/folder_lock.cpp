#include "lib/platform/folder_lock.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <condition_variable>
#include <csignal>
#include <filesystem>
#include <mutex>

namespace vit {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::system_clock;

constexpr auto kHeartbeat = 10s;
constexpr auto kLease = 2min;
constexpr auto kPause = 100ms;
constexpr Index kLargestText = 4096;

std::string name_of(pid_t process) { return fmt::format("process {} on {}", process, host_name()); }

// Containers share a kernel but not their processes' numbers, and have host names of their own.
bool has_ended(const std::string& holder) {
  const auto process = static_cast<pid_t>(std::strtol(holder.substr(holder.find(' ') + 1).c_str(), nullptr, 10));
  return holder == name_of(process) && kill(process, 0) != 0 && errno == ESRCH;
}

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
  file_->append(boot + name_of(getpid()));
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
  for (Clock::time_point last_beat; Clock::now() - start < 2 * kLease; std::this_thread::sleep_for(kPause)) {
    if (std::optional<File> own = File::create_unless_there(path)) {
      while (own->lock() == File::Lock::held_elsewhere) std::this_thread::sleep_for(10ms);  // by one that only looks
      file_.emplace(std::move(*own));
      return;
    }
    const File other = File::extend_or_create(path);
    const File::Lock lock = other.lock();
    const Clock::time_point beat = other.stamp().modified;
    std::string holder(std::min(other.size(), kLargestText), ' ');
    other.read(0, holder.data(), std::ssize(holder));
    const bool is_here = holder.starts_with(boot);
    holder.erase(0, holder.find('\n') + 1);

    const bool is_renewed = last_beat != Clock::time_point{} && beat != last_beat;
    if ((is_here && lock == File::Lock::held_elsewhere) || is_renewed) throw Busy(holder);
    last_beat = beat;
    const bool is_dead = is_here && (lock == File::Lock::taken || has_ended(holder));
    const auto lease = lock == File::Lock::taken ? 3 * kHeartbeat : kLease;
    if (!is_dead && Clock::now() - std::min(beat, start) <= lease) continue;
    if (other.is_at_its_path()) std::filesystem::remove(path);
    last_beat = {};
  }
  throw std::runtime_error(path + ": cannot lock");
}

void FolderLock::require_held() const {
  if (file_->is_at_its_path()) return;
  throw std::runtime_error(file_->path() +
                           ": this run's lock has been removed, or taken over while the run was suspended. Another run "
                           "may be using the folder, so this one stops");
}

}  // namespace vit
