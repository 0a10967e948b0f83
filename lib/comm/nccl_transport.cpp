#include "lib/comm/nccl_transport.hpp"

#include <stdexcept>

#ifdef VIT_NCCL

#include <nccl.h>

namespace vit {
namespace {

void check(ncclResult_t result) {
  if (result != ncclSuccess)
    throw std::runtime_error(std::string("NCCL: ") + ncclGetErrorString(result) + "; NCCL_DEBUG=WARN tells more");
}

ncclDataType_t type_of(const Tensor& tensor) {
  switch (tensor.dtype) {
    case DType::u8: return ncclUint8;
    case DType::bf16: return ncclBfloat16;
    case DType::f16: return ncclFloat16;
    case DType::f32: return ncclFloat32;
    case DType::f64: return ncclFloat64;
    case DType::i32: return ncclInt32;
  }
  return ncclUint8;
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(CudaBackend& backend, Transport& host, int size, int index)
      : backend_(backend), size_(size), index_(index) {
    ncclUniqueId id{};
    if (index == 0) check(ncclGetUniqueId(&id));
    const Tensor row{reinterpret_cast<std::byte*>(&id), DType::u8, 1, sizeof id};
    host.wait(host.start(all_gather(row, 1)));  // the one row is the first member's piece
    check(ncclCommInitRank(&comm_, size, id, index));
    backend.while_waiting(check_peers_);
  }

  // After a failure the other members may never come, and the job is about to be aborted.
  ~NcclTransport() override {
    if (std::uncaught_exceptions() == 0) ncclCommDestroy(comm_);
  }

  int start(const Collective& collective) override {
    return grouped([&](cudaStream_t stream) { enqueue(collective, stream); });
  }

  // In one group, sends and receives progress together, so neighbours that both send first do not deadlock.
  int start(std::span<const Message> messages) override {
    const auto empty = [](const Message& message) { return message.data.size() == 0; };
    if (std::all_of(messages.begin(), messages.end(), empty)) return kNothing;
    return grouped([&](cudaStream_t stream) {
      for (const auto& [direction, peer, data] : messages) {
        if (data.size() == 0) continue;
        check(direction == Message::Direction::send
                  ? ncclSend(data.data, data.size(), type_of(data), peer, comm_, stream)
                  : ncclRecv(data.data, data.size(), type_of(data), peer, comm_, stream));
      }
    });
  }

  void wait(int ticket) override {
    if (ticket != kNothing) backend_.join(ticket);
  }

 private:
  static constexpr int kNothing = -1;

  int grouped(const std::function<void(cudaStream_t)>& calls) {
    return backend_.fork([&](cudaStream_t stream) {
      check(ncclGroupStart());
      calls(stream);
      check(ncclGroupEnd());
    });
  }

  void enqueue(const Collective& collective, cudaStream_t stream) const {
    const Tensor& all = collective.data;
    const ncclDataType_t type = type_of(all);
    if (collective.kind == Collective::Kind::all_reduce)
      return check(ncclAllReduce(all.data, all.data, all.size(), type, ncclSum, comm_, stream));
    const bool gathers = collective.gathers();
    if (const Tensor own = all.row_range(collective.piece(size_, index_));
        collective.piece(size_, 0).size() * size_ == all.rows) {
      return check(gathers ? ncclAllGather(own.data, all.data, own.size(), type, comm_, stream)
                           : ncclReduceScatter(all.data, own.data, own.size(), type, ncclSum, comm_, stream));
    }
    // NCCL's own take equal pieces only.
    for (int member = 0; member < size_; ++member) {
      const Tensor piece = all.row_range(collective.piece(size_, member));
      if (piece.size() == 0) continue;
      check(gathers ? ncclBroadcast(piece.data, piece.data, piece.size(), type, member, comm_, stream)
                    : ncclReduce(piece.data, piece.data, piece.size(), type, ncclSum, member, comm_, stream));
    }
  }

  CudaBackend& backend_;
  int size_;
  int index_;
  ncclComm_t comm_ = nullptr;
  std::shared_ptr<CudaBackend::Check> check_peers_ = std::make_shared<CudaBackend::Check>([this](bool /*begins*/) {
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(comm_, &state));
    check(state);
  });
};

}  // namespace

std::unique_ptr<Transport> make_nccl_transport(CudaBackend& backend, Transport& host, int size, int index) {
  return std::make_unique<NcclTransport>(backend, host, size, index);
}

}  // namespace vit

#else

std::unique_ptr<vit::Transport> vit::make_nccl_transport(CudaBackend& /*backend*/, Transport& /*host*/, int /*size*/,
                                                         int /*index*/) {
  throw std::runtime_error("this vit_train was built without NCCL");
}

#endif
