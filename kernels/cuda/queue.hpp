#pragma once

#include <vector>

#include "kernels/cuda/backend.hpp"
#include "kernels/cuda/runtime.hpp"

namespace vit::cuda {

using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

// The order of work on the GPU: streams for operations, traffic and prefetching, and the events between them.
class Queue {
 public:
  Queue();

  cudaStream_t stream() const { return compute_.get(); }

  // These go through pinned memory, so an upload's source is free at once. A download waits for all operations.
  void upload(const void* from, std::byte* to, Index bytes);
  void download(const std::byte* from, void* to, Index bytes);

  void finish() {  // waits for all operations
    wait_for(stream());
    pinned_used_ = 0;
  }

  double seconds_of(const std::function<void()>& work);  // on the GPU's own clock

  // As CudaBackend describes them.
  int fork(const std::function<void(cudaStream_t)>& enqueue);
  void join(int ticket);
  void prefetch(const void* from, Index bytes);
  void take_prefetched(std::byte* to, Index bytes) const;
  void while_waiting(std::weak_ptr<CudaBackend::Check> check) { checks_.push_back(std::move(check)); }

  // What `work` puts on the streams for operations and traffic, without running it.
  Graph capture(const std::function<void()>& work) const;
  void play(const Graph& graph) const;

 private:
  using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
  using Event = Owned<cudaEvent_t, cudaEventDestroy>;
  using Pinned = Owned<std::byte*, cudaFreeHost>;

  struct Prefetch {
    Stream stream;
    Event arrived;
    Event taken;
    Pinned on_host;
    Buffer on_device{nullptr, nullptr};
    Index capacity = 0;
  };

  void wait_for(cudaStream_t awaited);

  Stream compute_;
  Stream traffic_;
  Event ready_;
  std::vector<Event> arrivals_;  // by ticket
  std::vector<int> free_tickets_;
  Pinned pinned_;
  Index pinned_used_ = 0;  // by copies that may not have run yet
  Prefetch prefetch_;
  std::vector<std::weak_ptr<CudaBackend::Check>> checks_;
};

}  // namespace vit::cuda
