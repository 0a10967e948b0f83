// Ends a job in which a rank has failed or hangs, with one message. There is no thread: ranks keep watch as they wait.
#pragma once

#include <chrono>
#include <optional>
#include <string>

namespace vit {

// For all later waits of this process. Without a limit, a wait only answers the questions of other ranks.
void set_wait_limit(std::optional<double> seconds);

// One wait, on the thread that calls MPI:
//
//   for (WaitTimer timer; busy();) timer.poll();
//
// Neither function returns once the wait has passed the limit. Both do nothing in a process without MPI.
class WaitTimer {
 public:
  void poll();  // lets MPI progress too
  void tick();  // for a loop that calls MPI itself

 private:
  std::chrono::steady_clock::time_point looked_ = std::chrono::steady_clock::now();
  double seconds_ = 0;
};

// For a failure that the other ranks cannot know of. If several ranks fail at once, one of them speaks.
[[noreturn]] void end_job(const std::string& cause);

}  // namespace vit
