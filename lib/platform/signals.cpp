#include "lib/platform/signals.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>

#include "lib/platform/folder_lock.hpp"
#include "lib/platform/launcher.hpp"

namespace vit {
namespace {

constexpr std::array kSignals{std::pair{SIGUSR1, "USR1"}, std::pair{SIGTERM, "TERM"}, std::pair{SIGINT, "INT"}};

std::atomic<int> noted = 0;  // the handler may run on any thread
std::atomic<bool> urgent = false;
static_assert(std::atomic<int>::is_always_lock_free);

}  // namespace

void catch_stop_signals() {
  for (const auto& [number, name] : kSignals) {
    struct sigaction action {};
    action.sa_handler = [](int signal) {
      noted = signal;
      if (signal != SIGUSR1) urgent = true;
    };
    action.sa_flags = SA_RESTART | (number == SIGINT ? SA_RESETHAND : 0);
    sigaction(number, &action, nullptr);
  }
  std::signal(SIGXFSZ, SIG_IGN);  // a file past `ulimit -f` is then an error like a full disk
}

void release_stop_signals() {
  for (const auto& [number, name] : kSignals) std::signal(number, SIG_DFL);
  if (noted != 0) std::raise(noted);
}

std::string how_to_stop() {
  const std::string command = fmt::format("`kill -USR1 {}` on {}", getpid(), host_name());
  if (!has_launcher()) return fmt::format("with Ctrl-C or {}, which save first", command);
  return fmt::format("with {}, which saves first; after Ctrl-C, {} may leave too little time to save a large model",
                     command, is_under_mpirun() ? "mpirun" : "the launcher");
}

bool must_stop_at_once() { return urgent; }
int noted_stop_signal() { return noted; }

const char* stop_signal_name(int signal) {
  for (const auto& [number, name] : kSignals) {
    if (number == signal) return name;
  }
  return nullptr;
}

}  // namespace vit
