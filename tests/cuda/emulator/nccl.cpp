// A double of NCCL, on MPI. As on a GPU, a call only joins a stream, and then blocks that stream until its peers come.
// Sends are never buffered, and members compare what they were asked to do.
#include <mpi.h>
#include <nccl.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <set>
#include <utility>
#include <vector>

#include "tests/cuda/emulator/machine.hpp"

using namespace vit::emulator;

// NOLINTNEXTLINE(readability-identifier-naming): the real header names it
struct ncclComm {
  MPI_Comm mpi = MPI_COMM_NULL;
  int size = 0;
  int rank = 0;
  std::set<int> connected;  // peers, and -1 for collectives
};

namespace {

enum class Kind : std::uint8_t { all_reduce, all_gather, reduce_scatter, broadcast, reduce, send, receive };

struct Call {
  Kind kind;
  const void* from;
  void* to;
  std::size_t count;
  ncclDataType_t type;
  int other;  // the root or the peer
  ncclComm_t comm;
  cudaStream_t stream;

  bool is_message() const { return kind == Kind::send || kind == Kind::receive; }
  std::size_t bytes() const {
    return count * (type == ncclUint8 ? 1 : type == ncclFloat32 ? 4 : type == ncclFloat64 ? 8 : 2);
  }
};

int group_depth = 0;
std::vector<Call> group;
cudaStream_t ordered = nullptr;  // which all communicators use

void wait_for(std::vector<MPI_Request>& requests) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(setting("EMULATED_PATIENCE", 120));
  for (int done = 0; done == 0;) {
    MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE);
    require(std::chrono::steady_clock::now() < deadline, "NCCL deadlocks: ranks issue their calls in different orders");
  }
}

// Every member's bytes, in order.
std::vector<char> gather(ncclComm_t comm, const void* own, std::size_t bytes) {
  std::vector<char> all(comm->size * bytes);
  if (own != nullptr) std::memcpy(&all[comm->rank * bytes], own, bytes);
  std::vector<MPI_Request> request(1);
  MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, all.data(), static_cast<int>(bytes), MPI_BYTE, comm->mpi, request.data());
  wait_for(request);
  return all;
}

using Signature = std::array<std::int64_t, 4>;

Signature signature_of(const Call& call) {
  return {call.is_message() ? -1 : static_cast<int>(call.kind), static_cast<std::int64_t>(call.count), call.type,
          call.is_message() ? 0 : call.other};
}

template <class T>
void add_up(const std::vector<char>& all, const Call& call, std::size_t first) {
  const auto* values = reinterpret_cast<const T*>(all.data());
  const std::size_t each = all.size() / sizeof(T) / call.comm->size;
  for (std::size_t i = 0; i < call.count; ++i) {
    T sum = 0;
    for (int member = 0; member < call.comm->size; ++member) sum += values[member * each + first + i];
    static_cast<T*>(call.to)[i] = sum;
  }
}

// As in a ring, each hop adds in f32 and rounds.
void add_up_halves(const std::vector<char>& all, const Call& call, std::size_t first) {
  const Number type = call.type == ncclBfloat16 ? Number::bf16 : Number::f16;
  const auto each = static_cast<std::int64_t>(all.size() / 2 / call.comm->size);
  for (std::int64_t i = 0; std::cmp_less(i, call.count); ++i) {
    for (int member = 0; member < call.comm->size; ++member) {
      const float term = read(type, &all[2 * first], member * each + i);
      write(type, call.to, i, member == 0 ? term : read(type, call.to, i) + term);
    }
  }
}

void run_collective(const Call& call) {
  const Signature own = signature_of(call);
  const std::vector<char> theirs = gather(call.comm, &own, sizeof own);
  for (std::size_t at = 0; at < theirs.size(); at += sizeof own)
    require(std::memcmp(&theirs[at], &own, sizeof own) == 0,
            "members differ in a collective's kind, count, type or root");

  const bool scatters = call.kind == Kind::reduce_scatter;
  const std::vector<char> all = gather(call.comm, call.from, call.bytes() * (scatters ? call.comm->size : 1));
  if (call.kind == Kind::all_gather) {
    std::memcpy(call.to, all.data(), all.size());
  } else if (call.kind == Kind::broadcast) {
    std::memcpy(call.to, &all[call.other * call.bytes()], call.bytes());
  } else if (call.kind != Kind::reduce || call.other == call.comm->rank) {
    const auto sum = call.type == ncclFloat32   ? add_up<float>
                     : call.type == ncclFloat64 ? add_up<double>
                                                : add_up_halves;
    sum(all, call, scatters ? call.comm->rank * call.count : 0);
  }
}

// The messages of one group progress together. Each travels behind its signature.
void run_messages(const std::vector<Call>& calls) {
  std::vector<MPI_Request> requests(calls.size());
  std::vector<std::vector<char>> packets;
  for (const Call& call : calls) {
    MPI_Request* request = &requests[packets.size()];
    std::vector<char>& packet = packets.emplace_back(sizeof(Signature) + call.bytes());
    const auto bytes = static_cast<int>(packet.size());
    if (call.kind == Kind::receive) {
      MPI_Irecv(packet.data(), bytes, MPI_BYTE, call.other, 0, call.comm->mpi, request);
      continue;
    }
    std::memcpy(packet.data(), signature_of(call).data(), sizeof(Signature));
    std::memcpy(&packet[sizeof(Signature)], call.from, call.bytes());
    MPI_Issend(packet.data(), bytes, MPI_BYTE, call.other, 0, call.comm->mpi, request);
  }
  wait_for(requests);
  for (std::size_t i = 0; i < calls.size(); ++i) {
    require(std::memcmp(packets[i].data(), signature_of(calls[i]).data(), sizeof(Signature)) == 0,
            "a send and its receive differ in count or type");
    if (calls[i].kind == Kind::receive) std::memcpy(calls[i].to, &packets[i][sizeof(Signature)], calls[i].bytes());
  }
}

void issue(const std::vector<Call>& calls) {
  if (calls.empty()) return;

  for (const Call& call : calls) {
    require(call.is_message() == calls[0].is_message() && call.stream == calls[0].stream,
            "a mixed group is not emulated");
    require(ordered == nullptr || ordered == call.stream, "communicators run on different streams, in no one order");
    ordered = call.stream;
    if (call.comm->connected.insert(call.is_message() ? call.other : -1).second)
      require_no_capture("NCCL's first contact");
  }
  enqueue(ordered, "nccl", [calls] {
    if (calls[0].is_message()) return run_messages(calls);
    for (const Call& call : calls) run_collective(call);
  });
}

ncclResult_t add(const Call& call, ncclRedOp_t operation = ncclSum) {
  const std::size_t bytes = call.bytes();
  const std::size_t all = bytes * call.comm->size;
  const std::size_t from_bytes = call.kind == Kind::reduce_scatter ? all : bytes;
  const std::size_t to_bytes = call.kind == Kind::all_gather ? all : bytes;
  require(call.other >= 0 && call.other < call.comm->size, "a root or a peer is not a member");
  if (call.kind != Kind::receive) require_on_device(call.from, from_bytes, "what NCCL sends");
  if (call.kind != Kind::send) require_on_device(call.to, to_bytes, "where NCCL receives");
  if (call.kind == Kind::all_reduce || call.kind == Kind::reduce_scatter || call.kind == Kind::reduce)
    require(operation == ncclSum && call.type != ncclUint8, "only sums of floats are emulated");

  const auto* from = static_cast<const char*>(call.from);
  const auto* to = static_cast<const char*>(call.to);
  if (!call.is_message() && from < to + to_bytes && to < from + from_bytes) {
    const auto place = static_cast<std::ptrdiff_t>(call.comm->rank * bytes);
    require(from - to == (call.kind == Kind::all_gather       ? place
                          : call.kind == Kind::reduce_scatter ? -place
                                                              : 0),
            "buffers overlap, but not as an in-place call needs");
  }
  group_depth > 0 ? group.push_back(call) : issue({call});
  return ncclSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
const char* ncclGetErrorString(ncclResult_t /*result*/) { return "an emulated error"; }

// An identifier holds its maker's rank, and a tag.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static int made = 0;
  std::array<int, 2> words{0, 1000 + made++ % 20000};
  MPI_Comm_rank(MPI_COMM_WORLD, words.data());
  std::memcpy(id->internal, words.data(), sizeof words);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  require_no_capture("ncclCommInitRank");
  std::array<int, 2> words{};
  std::memcpy(words.data(), id.internal, sizeof words);
  const auto [maker, tag] = words;
  require(tag >= 1000, "an identifier is not from ncclGetUniqueId");
  const char* host = std::getenv("NCCL_HOSTID");
  const auto host_hash = static_cast<int>(std::hash<std::string>{}(host != nullptr ? host : ""));
  std::array<int, 4> own{rank, 0, 0, host_hash};  // with the rank in MPI, and the device
  MPI_Comm_rank(MPI_COMM_WORLD, &own[1]);
  cudaGetDevice(&own[2]);
  std::vector<int> members(size);
  if (own[1] == maker) {
    std::set<std::pair<int, int>> devices;
    for (int i = 0; i < size; ++i) {
      if (i > 0) MPI_Recv(own.data(), 4, MPI_INT, MPI_ANY_SOURCE, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
      members.at(own[0]) = own[1];
      require(devices.emplace(own[2], own[3]).second, "two members of a communicator share a GPU and a host");
    }
    for (const int member : members) {
      if (member != maker) MPI_Send(members.data(), size, MPI_INT, member, tag + 20000, MPI_COMM_WORLD);
    }
  } else {
    MPI_Send(own.data(), 4, MPI_INT, maker, tag, MPI_COMM_WORLD);
    MPI_Recv(members.data(), size, MPI_INT, maker, tag + 20000, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }

  MPI_Group everyone = MPI_GROUP_NULL;
  MPI_Group chosen = MPI_GROUP_NULL;
  *comm = new ncclComm{.size = size, .rank = rank};
  MPI_Comm_group(MPI_COMM_WORLD, &everyone);
  MPI_Group_incl(everyone, size, members.data(), &chosen);
  MPI_Comm_create_group(MPI_COMM_WORLD, chosen, 999, &(*comm)->mpi);
  MPI_Group_free(&chosen);
  MPI_Group_free(&everyone);
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  finish_all();
  ordered = nullptr;
  MPI_Comm_free(&comm->mpi);
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*comm*/, ncclResult_t* state) {
  *state = setting("EMULATED_LINK_FAILS", 0) != 0 ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  require(group_depth > 0, "a group ends that did not start");
  if (--group_depth == 0) issue(std::exchange(group, {}));
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::all_reduce, from, to, count, type, 0, comm, stream}, operation);
}

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return add({Kind::all_gather, from, to, count, type, 0, comm, stream});
}

ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::reduce_scatter, from, to, count, type, 0, comm, stream}, operation);
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::broadcast, from, to, count, type, root, comm, stream});
}

ncclResult_t ncclReduce(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t operation,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::reduce, from, to, count, type, root, comm, stream}, operation);
}

ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add({Kind::send, from, nullptr, count, type, peer, comm, stream});
}

ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add({Kind::receive, nullptr, to, count, type, peer, comm, stream});
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
