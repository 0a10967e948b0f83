#include "kernels/cuda/queue.hpp"

#include <cstring>
#include <thread>

namespace vit::cuda {
namespace {

constexpr Index kPinnedBytes = Index{16} << 20U;

cudaStream_t make_stream(bool urgent) {
  int lowest = 0;
  int highest = 0;
  cudaStream_t stream = nullptr;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "read the streams' priorities");
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? highest : lowest), "create a stream");
  return stream;
}

cudaEvent_t make_event(unsigned flags = cudaEventDisableTiming) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "create an event");
  return event;
}

std::byte* make_pinned(Index bytes) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, bytes), "pin host memory");
  return static_cast<std::byte*>(memory);
}

}  // namespace

// Traffic goes first, because other GPUs are waiting for it.
Queue::Queue()
    : compute_(make_stream(false)),
      traffic_(make_stream(true)),
      ready_(make_event()),
      pinned_(make_pinned(kPinnedBytes)),
      prefetch_{Stream(make_stream(false)), Event(make_event()), Event(make_event())} {
  check(cudaEventRecord(prefetch_.taken.get(), stream()), "record an event");
}

void Queue::upload(const void* from, std::byte* to, Index bytes) {
  for (Index done = 0; done < bytes; done += kPinnedBytes) {
    const Index count = std::min(bytes - done, kPinnedBytes);
    if (pinned_used_ + count > kPinnedBytes) finish();
    std::byte* stage = pinned_.get() + pinned_used_;
    std::memcpy(stage, static_cast<const std::byte*>(from) + done, count);
    check(cudaMemcpyAsync(to + done, stage, count, cudaMemcpyHostToDevice, stream()), "copy to the GPU");
    pinned_used_ += round_up(count, kAlignment);
  }
}

// The stream reaches this copy after the uploads, so it may overwrite them.
void Queue::download(const std::byte* from, void* to, Index bytes) {
  for (Index done = 0; done < bytes; done += kPinnedBytes) {
    const Index count = std::min(bytes - done, kPinnedBytes);
    check(cudaMemcpyAsync(pinned_.get(), from + done, count, cudaMemcpyDeviceToHost, stream()), "copy from the GPU");
    finish();
    std::memcpy(static_cast<std::byte*>(to) + done, pinned_.get(), count);
  }
}

double Queue::seconds_of(const std::function<void()>& work) {
  const Event start(make_event(cudaEventDefault));
  const Event end(make_event(cudaEventDefault));
  check(cudaEventRecord(start.get(), stream()), "record an event");
  work();
  check(cudaEventRecord(end.get(), stream()), "record an event");
  finish();
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "time the GPU");
  return milliseconds / 1e3;
}

void Queue::prefetch(const void* from, Index bytes) {
  auto& [uploads, arrived, taken, on_host, on_device, capacity] = prefetch_;
  wait_for(uploads.get());
  if (bytes > capacity) {
    finish();
    on_host.reset(make_pinned(bytes));
    on_device = allocate(bytes);
    capacity = bytes;
  }
  std::memcpy(on_host.get(), from, bytes);
  check(cudaStreamWaitEvent(uploads.get(), taken.get(), 0), "wait for an event");
  check(cudaMemcpyAsync(on_device.get(), on_host.get(), bytes, cudaMemcpyHostToDevice, uploads.get()),
        "copy to the GPU");
  check(cudaEventRecord(arrived.get(), uploads.get()), "record an event");
}

// A copy within the GPU is quick, and lets one recorded graph read every batch.
void Queue::take_prefetched(std::byte* to, Index bytes) const {
  check(cudaStreamWaitEvent(stream(), prefetch_.arrived.get(), 0), "wait for an event");
  check(cudaMemcpyAsync(to, prefetch_.on_device.get(), bytes, cudaMemcpyDeviceToDevice, stream()), "copy on the GPU");
  check(cudaEventRecord(prefetch_.taken.get(), stream()), "record an event");
}

// Polls, because a blocking wait would starve MPI and hide a peer's failure.
void Queue::wait_for(cudaStream_t awaited) {
  cudaError_t status = cudaStreamQuery(awaited);
  for (bool begins = true; status == cudaErrorNotReady; begins = false, status = cudaStreamQuery(awaited)) {
    for (const auto& weak : checks_) {
      if (const auto alive = weak.lock()) (*alive)(begins);
    }
    std::this_thread::yield();
  }
  check(status, "finish the GPU's work");
}

int Queue::fork(const std::function<void(cudaStream_t)>& enqueue) {
  if (free_tickets_.empty()) {
    free_tickets_.push_back(static_cast<int>(arrivals_.size()));
    arrivals_.emplace_back(make_event());
  }
  const int ticket = free_tickets_.back();
  free_tickets_.pop_back();
  check(cudaEventRecord(ready_.get(), stream()), "record an event");
  check(cudaStreamWaitEvent(traffic_.get(), ready_.get(), 0), "wait for an event");
  enqueue(traffic_.get());
  check(cudaEventRecord(arrivals_[ticket].get(), traffic_.get()), "record an event");
  return ticket;
}

void Queue::join(int ticket) {
  check(cudaStreamWaitEvent(stream(), arrivals_[ticket].get(), 0), "wait for an event");
  free_tickets_.push_back(ticket);
}

// The capture is this thread's alone, since NCCL has threads that call CUDA meanwhile.
Graph Queue::capture(const std::function<void()>& work) const {
  check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal), "begin a CUDA graph");
  work();
  cudaGraph_t recorded = nullptr;
  check(cudaStreamEndCapture(stream(), &recorded), "record a CUDA graph; try cuda.graphs: false");
  const Owned<cudaGraph_t, cudaGraphDestroy> owner(recorded);
  cudaGraphExec_t ready = nullptr;
  check(cudaGraphInstantiateWithFlags(&ready, recorded, cudaGraphInstantiateFlagUseNodePriority),
        "build a CUDA graph; try cuda.graphs: false");
  return Graph(ready);
}

void Queue::play(const Graph& graph) const { check(cudaGraphLaunch(graph.get(), stream()), "launch a CUDA graph"); }

}  // namespace vit::cuda
