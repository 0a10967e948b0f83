#include "lib/comm/world.hpp"

#include <array>
#include <cstdlib>
#include <numeric>

#include "lib/base/error.hpp"
#include "lib/comm/mpi_transport.hpp"
#include "lib/comm/watchdog.hpp"
#include "lib/platform/launcher.hpp"

namespace vit {
namespace {

std::vector<int> first_ranks(int count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

int rank_count(MPI_Comm comm) {
  int size = 0;
  MPI_Comm_size(comm, &size);
  return size;
}

// Waits, under the watchdog, for what start(request) begins.
template <class Start>
void complete(Call call, const Start& start) {
  const Awaiting awaiting(call);
  MPI_Request request = MPI_REQUEST_NULL;
  start(&request);
  wait_for({&request, 1});
}

}  // namespace

struct World::Communicator {
  MPI_Comm comm;
  CollectiveLog log;

  explicit Communicator(MPI_Comm handle) : comm(handle), log("world", first_ranks(rank_count(handle))) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() { comm == MPI_COMM_WORLD ? MPI_Finalize() : MPI_Comm_free(&comm); }

  void all_reduce(void* values, int count, MPI_Datatype type, MPI_Op op) {
    complete(log.note_collective("all_reduce"),
             [&](MPI_Request* request) { MPI_Iallreduce(MPI_IN_PLACE, values, count, type, op, comm, request); });
  }

  void broadcast(void* values, int count, MPI_Datatype type, int root) {
    complete(log.note_collective("broadcast"),
             [&](MPI_Request* request) { MPI_Ibcast(values, count, type, root, comm, request); });
  }

  static std::unique_ptr<Communicator> start() {
    if (!has_launcher()) return nullptr;
    const char* level = std::getenv("OMPI_MPI_THREAD_LEVEL");  // which Open MPI 4.1 itself reads only in MPI_Init
    const int wanted = level == nullptr ? MPI_THREAD_MULTIPLE : static_cast<int>(std::strtol(level, nullptr, 10));
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, std::clamp<int>(wanted, MPI_THREAD_FUNNELED, MPI_THREAD_MULTIPLE), &provided);
    if (provided < MPI_THREAD_FUNNELED) throw std::runtime_error("this MPI library does not allow threads");
    return std::make_unique<Communicator>(MPI_COMM_WORLD);
  }
};

World::World() : World(Communicator::start()) {}
World World::alone() { return World(nullptr); }
World::World(World&& other) noexcept = default;
World::~World() = default;

World::World(std::unique_ptr<Communicator> communicator) : communicator_(std::move(communicator)) {
  if (!communicator_) return;
  MPI_Comm_rank(communicator_->comm, &rank_);
  MPI_Comm_size(communicator_->comm, &size_);
}

Connect World::connector(Index chunk) const {
  return [this, chunk](const std::vector<int>& ranks) {
    return make_mpi_transport(join_ranks(communicator_->comm, ranks), chunk);
  };
}

World World::first(int count) const {
  return World(count == 1 ? nullptr
                          : std::make_unique<Communicator>(join_ranks(communicator_->comm, first_ranks(count))));
}

void World::run_or_fail_on_all_ranks(const std::function<void()>& work) const {
  std::string message;
  int is_input = 0;
  int culprit = rank_;
  try {
    work();
    culprit = size_;
  } catch (const std::exception& error) {
    message = explain(error);
    is_input = dynamic_cast<const InputError*>(&error) != nullptr ? 1 : 0;
  }
  if (size_ > 1) communicator_->all_reduce(&culprit, 1, MPI_INT, MPI_MIN);
  if (culprit == size_) return;
  if (size_ > 1) {
    std::array header{is_input, static_cast<int>(message.size())};
    communicator_->broadcast(header.data(), header.size(), MPI_INT, culprit);
    is_input = header[0];
    message.resize(header[1]);
    communicator_->broadcast(message.data(), header[1], MPI_CHAR, culprit);
  }
  if (culprit > 0) message = "rank " + std::to_string(culprit) + ": " + message;
  if (is_input != 0) throw InputError(message);
  throw RunError(message);
}

void World::guard(const std::function<void()>& work) {
  try {
    work();
  } catch (const InputError&) {
    throw;
  } catch (const RunError&) {
    throw;
  } catch (const std::exception& error) {
    end_job(explain(error));
  }
}

void World::max(std::span<Index> values) const {
  if (size_ > 1) communicator_->all_reduce(values.data(), mpi_count(std::ssize(values)), MPI_INT64_T, MPI_MAX);
}

void World::broadcast(std::string& text) const {
  Index length = rank_ == 0 ? std::ssize(text) : 0;
  max({&length, 1});
  if (size_ == 1) return;
  text.resize(length);
  in_chunks(length, kChunk, [&](Range range) {
    communicator_->broadcast(text.data() + range.begin, mpi_count(range.size()), MPI_CHAR, 0);
  });
}

std::vector<std::vector<Index>> World::gather_on_host(const std::vector<Index>& values) const {
  if (size_ == 1) return {values};
  run_or_fail_on_all_ranks([] {});  // the watchdog sees who is late here, and cannot look into what follows
  MPI_Comm host = MPI_COMM_NULL;
  MPI_Comm_split_type(communicator_->comm, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &host);
  int ranks = 0;
  MPI_Comm_size(host, &ranks);
  const int count = mpi_count(std::ssize(values));
  std::vector<Index> flat(ranks * values.size());
  MPI_Allgather(values.data(), count, MPI_INT64_T, flat.data(), count, MPI_INT64_T, host);
  MPI_Comm_free(&host);
  std::vector<std::vector<Index>> all;
  for (auto start = flat.begin(); start != flat.end(); start += count) all.emplace_back(start, start + count);
  return all;
}

std::vector<std::string> World::gather(const std::string& text) const {
  std::vector<Index> lengths(size_);
  lengths[rank_] = std::ssize(text);
  max(lengths);
  if (rank_ != 0) {
    complete(communicator_->log.note_message(0), [&](MPI_Request* request) {
      MPI_Issend(text.data(), mpi_count(lengths[rank_]), MPI_CHAR, 0, kHostTag, communicator_->comm, request);
    });
    return {};
  }
  std::vector<std::string> texts{text};
  for (int from = 1; from < size_; ++from) {
    char* first = texts.emplace_back(lengths[from], ' ').data();
    complete(communicator_->log.note_message(from), [&](MPI_Request* request) {
      MPI_Irecv(first, mpi_count(lengths[from]), MPI_CHAR, from, kHostTag, communicator_->comm, request);
    });
  }
  return texts;
}

// Synchronous, so that the receiver never has to hold messages that it has not asked for.
void World::send(int to, std::span<const float> values, Index chunk) const {
  in_chunks(std::ssize(values), chunk, [&](Range range) {
    complete(communicator_->log.note_message(to), [&](MPI_Request* request) {
      MPI_Issend(values.data() + range.begin, mpi_count(range.size()), MPI_FLOAT, to, kHostTag, communicator_->comm,
                 request);
    });
  });
}

void World::receive(int from, std::span<float> values, Index chunk) const {
  in_chunks(std::ssize(values), chunk, [&](Range range) {
    complete(communicator_->log.note_message(from), [&](MPI_Request* request) {
      MPI_Irecv(values.data() + range.begin, mpi_count(range.size()), MPI_FLOAT, from, kHostTag, communicator_->comm,
                request);
    });
  });
}

}  // namespace vit
