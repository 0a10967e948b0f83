#include "lib/comm/mpi_transport.hpp"

#include <array>
#include <condition_variable>
#include <deque>
#include <functional>
#include <limits>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>

#include "lib/comm/rounds.hpp"
#include "lib/comm/watchdog.hpp"

namespace vit {
namespace {

// In bytes. Smaller pieces cost more in latency than a tree does, and the largest bounds the buffer that sums need.
constexpr Index kLeastRingPiece = Index{32} << 10U;
constexpr Index kMostRingPiece = Index{2} << 20U;
constexpr int kRoundTags = 32000;  // MPI promises 32,767 tags

MPI_Datatype mpi_type(DType dtype) {
  switch (dtype) {
    case DType::u8: return MPI_UINT8_T;
    case DType::bf16:
    case DType::f16: return MPI_UINT16_T;  // only ever moved
    case DType::f32: return MPI_FLOAT;
    case DType::f64: return MPI_DOUBLE;
  }
  return MPI_DATATYPE_NULL;
}

bool spans_hosts(MPI_Comm comm) {
  std::string name(MPI_MAX_PROCESSOR_NAME, ' ');
  int length = 0;
  MPI_Get_processor_name(name.data(), &length);
  const auto hash = static_cast<Index>(std::hash<std::string>{}(name.substr(0, length)) >> 1U);
  std::array<Index, 2> ends{hash, -hash};
  MPI_Allreduce(MPI_IN_PLACE, ends.data(), 2, MPI_INT64_T, MPI_MAX, comm);
  return ends[0] != -ends[1];
}

class MpiTransport final : public Transport {
 public:
  MpiTransport(MPI_Comm comm, Index chunk) : comm_(comm), chunk_(chunk) {
    MPI_Comm_size(comm, &size_);
    MPI_Comm_rank(comm, &rank_);
    all_.push_back(this);
    if (spans_hosts(comm)) mover_ = std::jthread([this](const std::stop_token& stop) { keep_moving(stop); });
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
    Flight& flight = flights_[ticket];
    const Tensor& data = collective.data;
    const bool tree_is_faster = size_ > 3 && data.bytes() < size_ * kLeastRingPiece;  // below 4, it saves no turn
    if (collective.kind == Collective::Kind::all_gather) {
      start_all_gather(collective, flight);
    } else if (collective.kind == Collective::Kind::broadcast) {
      start_broadcast(data, collective.root, flight);
    } else if (collective.kind == Collective::Kind::all_reduce && tree_is_faster) {
      for_chunks(data, [&](void* first, int count, MPI_Datatype type) {
        MPI_Iallreduce(MPI_IN_PLACE, first, count, type, MPI_SUM, comm_, flight.add());
      });
    } else {
      plan_rounds(collective, size_, rank_, std::min(chunk_, kMostRingPiece / size_of(data.dtype)), flight.rounds);
      flight.tag = kFirstRoundTag + static_cast<int>(sums_++ % kRoundTags);  // so that sums under way do not mix
      advance(flight);
    }
    return ticket;
  }

  int start(std::span<const Message> messages) override {
    const std::scoped_lock lock(mpi_mutex());
    const int ticket = open();
    for (const Message& message : messages) {
      for_chunks(message.data, [&](void* first, int count, MPI_Datatype type) {
        if (message.direction == Message::Direction::send) {
          MPI_Isend(first, count, type, message.peer, kExchangeTag, comm_, flights_[ticket].add());
        } else {
          MPI_Irecv(first, count, type, message.peer, kExchangeTag, comm_, flights_[ticket].add());
        }
      });
    }
    return ticket;
  }

  // Other ranks may need this one's next round of any sum, in any group, before they can get to this one.
  void wait(int ticket) override {
    const std::scoped_lock lock(mpi_mutex());
    Flight& flight = flights_[ticket];
    for (Vigil vigil; flight.moving(); vigil.tick()) {
      for (MpiTransport* transport : all_) transport->advance();
    }
    flight.rounds.clear();
    flight.started = 0;
    flight.counts.clear();
    flight.offsets.clear();
    free_.push_back(ticket);
  }

  void advance() override {
    const std::scoped_lock lock(mpi_mutex());
    for (Flight& flight : flights_) advance(flight);
  }

 private:
  // What MPI may read until the wait. Flights are reused, with their vectors' memory.
  struct Flight {
    std::vector<MPI_Request> requests;
    std::vector<int> counts;
    std::vector<int> offsets;
    std::vector<Round> rounds;
    std::size_t started = 0;  // of the rounds
    int tag = 0;
    std::vector<std::byte> addend;

    MPI_Request* add() { return &requests.emplace_back(); }
    bool moving() const { return !requests.empty() || started < rounds.size(); }
  };

  // A network is idle unless MPI is called many times during an operation. Within a host, moving data takes the same
  // cores as computing, so a thread would gain nothing.
  void keep_moving(const std::stop_token& stop) {
    const auto has_work = [this] {
      return std::any_of(flights_.begin(), flights_.end(), std::mem_fn(&Flight::moving));
    };
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::microseconds(200))) {
      std::unique_lock lock(mpi_mutex());
      if (opened_.wait(lock, stop, has_work)) advance();
    }
  }

  void advance(Flight& flight) const {
    while (flight.moving()) {
      int done = 0;
      MPI_Testall(mpi_count(std::ssize(flight.requests)), flight.requests.data(), &done, MPI_STATUSES_IGNORE);
      if (done == 0) return;
      flight.requests.clear();
      if (flight.started > 0 && flight.rounds[flight.started - 1].adds) {
        const Tensor& sum = flight.rounds[flight.started - 1].arriving;
        if (sum.cols > 0)
          MPI_Reduce_local(flight.addend.data(), sum.data, mpi_count(sum.cols), mpi_type(sum.dtype), MPI_SUM);
      }
      if (flight.started < flight.rounds.size()) {
        start_round(flight.rounds[flight.started++], flight);
      } else if (!flight.addend.empty()) {
        spare_addends_.push_back(std::exchange(flight.addend, {}));  // its wait may be a whole backward away
      }
    }
  }

  void start_round(const Round& round, Flight& flight) const {
    const auto& [to, leaving, from, arriving, adds] = round;
    if (adds && flight.addend.empty() && !spare_addends_.empty()) {
      flight.addend = std::move(spare_addends_.back());
      spare_addends_.pop_back();
    }
    if (adds && std::ssize(flight.addend) < arriving.bytes()) flight.addend.resize(arriving.bytes());
    if (leaving.cols > 0)
      MPI_Isend(leaving.data, mpi_count(leaving.cols), mpi_type(leaving.dtype), to, flight.tag, comm_, flight.add());
    if (arriving.cols > 0) {
      MPI_Irecv(adds ? flight.addend.data() : arriving.data, mpi_count(arriving.cols), mpi_type(arriving.dtype), from,
                flight.tag, comm_, flight.add());
    }
  }

  int open() {
    if (mover_.joinable()) opened_.notify_one();
    if (free_.empty()) {
      free_.push_back(static_cast<int>(flights_.size()));
      flights_.emplace_back();
    }
    const int ticket = free_.back();
    free_.pop_back();
    return ticket;
  }

  template <class Visit>
  void for_chunks(const Tensor& data, const Visit& visit) const {
    in_chunks(data.size(), chunk_, [&](Range range) {
      visit(data.data + range.begin * size_of(data.dtype), mpi_count(range.size()), mpi_type(data.dtype));
    });
  }

  void start_broadcast(const Tensor& data, int root, Flight& flight) {
    for_chunks(data, [&](void* first, int count, MPI_Datatype type) {
      MPI_Ibcast(first, count, type, root, comm_, flight.add());
    });
  }

  void start_all_gather(const Collective& collective, Flight& flight) {
    const Tensor& data = collective.data;
    if (data.size() > chunk_) {  // offsets are ints too
      for (int member = 0; member < size_; ++member)
        start_broadcast(data.row_range(collective.piece(size_, member)), member, flight);
      return;
    }
    for (int member = 0; member < size_; ++member) {
      const Range piece = collective.piece(size_, member).scaled(data.cols);
      flight.counts.push_back(mpi_count(piece.size()));
      flight.offsets.push_back(mpi_count(piece.begin));
    }
    MPI_Datatype type = mpi_type(data.dtype);
    MPI_Iallgatherv(MPI_IN_PLACE, 0, type, data.data, flight.counts.data(), flight.offsets.data(), type, comm_,
                    flight.add());
  }

  // Of this process.
  inline static std::vector<MpiTransport*> all_;
  inline static std::vector<std::vector<std::byte>> spare_addends_;

  MPI_Comm comm_;
  Index chunk_;
  int size_ = 0;
  int rank_ = 0;
  std::deque<Flight> flights_;
  std::vector<int> free_;
  Index sums_ = 0;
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
  for (Vigil vigil;; vigil.tick()) {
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
