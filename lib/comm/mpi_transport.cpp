#include "lib/comm/mpi_transport.hpp"

#include <pthread.h>

#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <limits>
#include <list>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>

#include "lib/comm/rounds.hpp"
#include "lib/comm/watchdog.hpp"

namespace vit {
namespace {

using Clock = std::chrono::steady_clock;

// For each group. While one chunk waits for its slowest member, the others keep the link busy. With many more, an early
// collective's second round would queue behind the first rounds of all later ones.
constexpr Index kChunksAtOnce = 3;

// Over TCP, Open MPI sends up to 64 KiB at once. For a longer message it first waits for the receiver's answer, which
// queues behind all that the receiver is sending.
constexpr Index kEagerBytes = Index{60} << 10U;

constexpr int kRoundTags = 32000;  // MPI promises 32,767 tags

bool spans_hosts(MPI_Comm comm) {
  std::string name(MPI_MAX_PROCESSOR_NAME, ' ');
  int length = 0;
  MPI_Get_processor_name(name.data(), &length);
  const auto hash = static_cast<Index>(std::hash<std::string>{}(name.substr(0, length)) >> 1U);
  std::array<Index, 2> ends{hash, -hash};
  MPI_Allreduce(MPI_IN_PLACE, ends.data(), 2, MPI_INT64_T, MPI_MAX, comm);
  return ends[0] != -ends[1];
}

// MPI_THREAD_SERIALIZED should do, but at that level Open MPI up to 4.1.6 sets up UCX for a single thread.
bool allows_second_thread() {
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  return level == MPI_THREAD_MULTIPLE;
}

// While a rank waits for the network, its core may be needed by another rank or by the kernel's network stack.
// Sleeping for a fraction of the time already waited lengthens a wait by no more than that fraction.
void nap(Clock::duration waited) {
  using namespace std::chrono_literals;
  if (waited > 200us) std::this_thread::sleep_for(std::min<Clock::duration>(waited / 4, 1ms));
}

class MpiTransport final : public Transport {
 public:
  MpiTransport(MPI_Comm comm, Index chunk) : comm_(comm), chunk_(chunk), spans_hosts_(spans_hosts(comm)) {
    MPI_Comm_size(comm, &size_);
    MPI_Comm_rank(comm, &rank_);
    all_.push_back(this);
    if (!spans_hosts_ || !allows_second_thread()) return;
    mover_ = std::jthread([this](const std::stop_token& stop) { keep_moving(stop); });
    pthread_setname_np(mover_.native_handle(), "mpi progress");
  }

  // After a failure the other members may never come, and the job is about to be aborted.
  ~MpiTransport() override {
    mover_ = {};
    const std::scoped_lock lock(mpi_mutex());
    std::erase(all_, this);
    if (std::uncaught_exceptions() == 0) MPI_Comm_free(&comm_);
  }

  int start(const Collective& collective) override {
    const std::scoped_lock lock(mpi_mutex());
    const int ticket = open();
    if (const Index chunks = Chunk::count(collective, size_)) queue_.push_back({ticket, collective, {0, chunks}});
    advance();
    return ticket;
  }

  int start(std::span<const Message> messages) override {
    const std::scoped_lock lock(mpi_mutex());
    Exchange& exchange = exchanges_.emplace_back(Exchange{open()});
    for (const Message& message : messages)
      post(message, kExchangeTag, message.direction == Message::Direction::send ? exchange.sends : exchange.receives);
    return exchange.ticket;
  }

  void wait(int ticket) override {
    const auto has_it = [ticket](const auto& entry) { return entry.ticket == ticket; };
    advance_while([&] { return any(queue_, has_it) || any(flights_, has_it) || any(exchanges_, has_it); });
  }

  bool wait_for_receives(int ticket) override {
    const auto receives = [ticket](const Exchange& entry) { return entry.ticket == ticket && !entry.receives.empty(); };
    advance_while([&] { return any(exchanges_, receives); });
    return true;
  }

  // All members start chunks in one order, so the oldest is under way everywhere, and the limit cannot deadlock.
  void advance() override {
    const std::scoped_lock lock(mpi_mutex());
    exchanges_.remove_if(
        [](Exchange& exchange) { return have_ended(exchange.receives) && have_ended(exchange.sends); });
    flights_.remove_if([this](Flight& flight) { return !move_on(flight); });
    while (!queue_.empty() && std::ssize(flights_) < kChunksAtOnce) {
      if (!move_on(start_chunk())) flights_.pop_back();
    }
  }

 private:
  using Requests = std::vector<MPI_Request>;

  struct Queued {
    int ticket;
    Collective collective;
    Range chunks;  // that have not started
  };

  // A chunk under way.
  struct Flight {
    int ticket;
    int tag;  // so that chunks do not mix
    std::vector<std::byte> buffer;
    std::optional<Chunk> chunk;
    Requests requests;
  };

  struct Exchange {
    int ticket;
    Requests receives;
    Requests sends;
  };

  static bool any(const auto& entries, const auto& test) { return std::any_of(entries.begin(), entries.end(), test); }

  static bool have_ended(Requests& requests) {
    int done = 1;
    if (!requests.empty()) MPI_Testall(mpi_count(std::ssize(requests)), requests.data(), &done, MPI_STATUSES_IGNORE);
    if (done != 0) requests.clear();
    return done != 0;
  }

  // Other ranks may need this one's next round, in any group, before they can get to what this one waits for.
  void advance_while(const auto& is_under_way) const {
    const std::scoped_lock lock(mpi_mutex());
    Clock::time_point progressed = Clock::now();
    for (WaitTimer timer; is_under_way(); timer.tick()) {
      const Index before = rounds_;
      for (MpiTransport* transport : all_) transport->advance();
      if (rounds_ != before) progressed = Clock::now();
      if (spans_hosts_ && is_under_way()) nap(Clock::now() - progressed);
    }
  }

  // A network is idle unless MPI is called many times during an operation. Within a host, moving data takes the same
  // cores as computing, so a thread would gain nothing.
  void keep_moving(const std::stop_token& stop) {
    const auto has_work = [this] { return !flights_.empty() || !exchanges_.empty(); };
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::microseconds(200))) {
      std::unique_lock lock(mpi_mutex());
      if (opened_.wait(lock, stop, has_work)) advance();
    }
  }

  int open() {
    if (spans_hosts_) opened_.notify_one();
    return static_cast<int>(tickets_++ % std::numeric_limits<int>::max());
  }

  Flight& start_chunk() {
    Queued& next = queue_.front();
    Flight& flight = flights_.emplace_back();
    flight.ticket = next.ticket;
    flight.tag = kFirstRoundTag + static_cast<int>(chunks_++ % kRoundTags);
    if (!spare_buffers_.empty()) {
      flight.buffer = std::move(spare_buffers_.back());
      spare_buffers_.pop_back();
    }
    flight.chunk.emplace(next.collective, size_, rank_, next.chunks.begin++, flight.buffer);
    if (next.chunks.empty()) queue_.pop_front();
    return flight;
  }

  // Returns whether the chunk is still under way.
  bool move_on(Flight& flight) {
    while (have_ended(flight.requests)) {
      if (!flight.chunk->next_round(messages_)) {
        spare_buffers_.push_back(std::move(flight.buffer));
        return false;
      }
      ++rounds_;
      for (const Message& message : messages_) post(message, flight.tag, flight.requests);
    }
    return true;
  }

  void post(const Message& message, int tag, Requests& requests) const {
    const Index element = size_of(message.data.dtype);
    const Index most = std::min(chunk_, (spans_hosts_ ? kEagerBytes : std::numeric_limits<int>::max()) / element);
    in_chunks(message.data.size(), most, [&](Range range) {
      std::byte* first = message.data.data + range.begin * element;
      const int bytes = mpi_count(range.size() * element);
      if (message.direction == Message::Direction::send) {
        MPI_Isend(first, bytes, MPI_BYTE, message.peer, tag, comm_, &requests.emplace_back());
      } else {
        MPI_Irecv(first, bytes, MPI_BYTE, message.peer, tag, comm_, &requests.emplace_back());
      }
    });
  }

  // These are shared by all of the process's groups.
  inline static Index rounds_ = 0;  // that have been started
  inline static std::vector<MpiTransport*> all_;
  inline static std::vector<std::vector<std::byte>> spare_buffers_;

  MPI_Comm comm_;
  Index chunk_;
  bool spans_hosts_;
  int size_ = 0;
  int rank_ = 0;
  Index tickets_ = 0;
  Index chunks_ = 0;
  std::deque<Queued> queue_;
  std::list<Flight> flights_;  // oldest first
  std::list<Exchange> exchanges_;
  std::vector<Message> messages_;
  std::condition_variable_any opened_;
  std::jthread mover_;  // for a group that spans hosts
};

}  // namespace

MPI_Comm join_ranks(MPI_Comm parent, const std::vector<int>& ranks) {
  MPI_Group everyone = MPI_GROUP_NULL;
  MPI_Group chosen = MPI_GROUP_NULL;
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Comm_group(parent, &everyone);
  MPI_Group_incl(everyone, static_cast<int>(ranks.size()), ranks.data(), &chosen);
  MPI_Comm_create_group(parent, chosen, 0, &comm);
  MPI_Group_free(&chosen);
  MPI_Group_free(&everyone);
  return comm;
}

std::unique_ptr<Transport> make_mpi_transport(MPI_Comm comm, Index chunk) {
  return std::make_unique<MpiTransport>(comm, chunk);
}

std::recursive_mutex& mpi_mutex() {
  static std::recursive_mutex mutex;
  return mutex;
}

void wait_for(std::span<MPI_Request> requests) {
  for (WaitTimer timer;; timer.tick()) {
    int done = 0;
    MPI_Testall(mpi_count(std::ssize(requests)), requests.data(), &done, MPI_STATUSES_IGNORE);
    if (done != 0) return;
  }
}

int mpi_count(Index count) {
  if (count > std::numeric_limits<int>::max())
    throw std::length_error("a message of " + std::to_string(count) + " elements is more than MPI can count");
  return static_cast<int>(count);
}

}  // namespace vit
