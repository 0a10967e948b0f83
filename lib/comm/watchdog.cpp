#include "lib/comm/watchdog.hpp"

#include <fmt/format.h>
#include <mpi.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <thread>

#include "lib/base/text.hpp"
#include "lib/comm/collective_log.hpp"
#include "lib/comm/mpi_transport.hpp"

namespace vit {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kLookEvery = 50ms;  // so a shorter wait costs only readings of the clock

bool has_mpi() {
  int started = 0;
  MPI_Initialized(&started);
  return started != 0;
}

// A rank that wants to end the job first calls the roll. Ranks that are waiting answer with their collective logs, and
// the lowest caller speaks for all.
class RollCall {
 public:
  const std::map<int, std::string>& answers() const { return answers_; }

  void listen() {
    while (const auto call = receive(kRollCallTag)) {
      lowest_caller_ = std::min(lowest_caller_.value_or(call->first), call->first);
      send(call->first, kAnswerTag, CollectiveLog::answer(call->first));
    }
    while (const auto answer = receive(kAnswerTag)) answers_.insert(*answer);
  }

  // Returns if this rank is to speak, or if the one that should have has not ended the job.
  void take_floor(int rank, int ranks, Clock::duration patience) {
    listen_for(20ms);
    const bool first = !lowest_caller_;
    if (first) {
      for (int other = 0; other < ranks; ++other) {
        if (other != rank) send(other, kRollCallTag, "");
      }
      listen_for(patience);
    }
    if (!first || lowest_caller_.value_or(rank) < rank) listen_for(20s);
  }

 private:
  void listen_for(Clock::duration time) {
    for (const auto end = Clock::now() + time; Clock::now() < end; std::this_thread::sleep_for(1ms)) listen();
  }

  // The receiver may never come, so nothing waits for it.
  void send(int to, Tag tag, std::string text) {
    const std::string& kept = sent_.emplace_back(std::move(text));
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Isend(kept.data(), mpi_count(std::ssize(kept)), MPI_CHAR, to, tag, MPI_COMM_WORLD, &request);
    MPI_Request_free(&request);
  }

  static std::optional<std::pair<int, std::string>> receive(Tag tag) {
    int arrived = 0;
    MPI_Status status;
    MPI_Iprobe(MPI_ANY_SOURCE, tag, MPI_COMM_WORLD, &arrived, &status);
    if (arrived == 0) return std::nullopt;
    int length = 0;
    MPI_Get_count(&status, MPI_CHAR, &length);
    std::string text(length, ' ');
    MPI_Recv(text.data(), length, MPI_CHAR, status.MPI_SOURCE, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return std::pair{status.MPI_SOURCE, text};
  }

  std::optional<int> lowest_caller_;
  std::map<int, std::string> answers_;
  std::deque<std::string> sent_;
};

RollCall& roll_call() {
  static RollCall instance;
  return instance;
}

std::optional<double> wait_limit;

[[noreturn]] void speak_and_end(Clock::duration patience, const std::function<std::string(int, int)>& cause) {
  int rank = 0;
  int ranks = 1;
  if (has_mpi()) {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  }
  if (ranks > 1) roll_call().take_floor(rank, ranks, patience);
  std::fputs(fmt::format("error: rank {}: {}\n", rank, escape_line(cause(rank, ranks))).c_str(), stderr);
  if (ranks > 1) MPI_Abort(MPI_COMM_WORLD, 1);
  std::_Exit(1);
}

}  // namespace

void set_wait_limit(std::optional<double> seconds) { wait_limit = seconds; }

void WaitTimer::poll() {
  const std::scoped_lock lock(mpi_mutex());
  int arrived = 0;
  if (has_mpi()) MPI_Iprobe(MPI_ANY_SOURCE, kRollCallTag, MPI_COMM_WORLD, &arrived, MPI_STATUS_IGNORE);
  tick();
}

void WaitTimer::tick() {
  const Clock::time_point now = Clock::now();
  if (now - looked_ < kLookEvery || !has_mpi()) return;
  // A long gap means that this process was suspended, most likely with the rest of the job.
  seconds_ += std::min(std::chrono::duration<double>(now - looked_).count(), 0.5);
  looked_ = now;
  roll_call().listen();
  if (!wait_limit || seconds_ < *wait_limit) return;
  speak_and_end(2s, [](int rank, int ranks) {
    return fmt::format("the job hangs. This rank has waited {:g} s, which is parallel.timeout_seconds, for {}",
                       *wait_limit, CollectiveLog::explain_hang(rank, ranks, roll_call().answers()));
  });
}

void end_job(const std::string& cause) {
  const std::scoped_lock lock(mpi_mutex());
  speak_and_end(300ms, [&](int /*rank*/, int /*ranks*/) { return cause; });
}

}  // namespace vit
