// Doubles of the runtime's streams, events and graphs.
#include <algorithm>
#include <deque>
#include <memory>
#include <set>
#include <vector>

#include "tests/cuda/emulator/machine.hpp"

namespace vit::emulator {
namespace {

struct Lane;

// The point at which a lane has done so many items.
struct Mark {
  std::shared_ptr<Lane> lane;
  std::size_t items = 0;
};

struct Item {
  std::function<void()> work;  // or else it waits
  Mark awaited;
};

// The work of one stream, in a graph or outside.
struct Lane {
  std::deque<Item> left;
  std::size_t done = 0;
  bool captured = false;
};

using Lanes = std::vector<std::shared_ptr<Lane>>;

bool can_advance(const std::shared_ptr<Lane>& lane) {
  if (lane->left.empty()) return false;
  const Item& next = lane->left.front();
  return next.work || next.awaited.lane->done >= next.awaited.items;
}

// A lane runs as far ahead as its events let it, which is when a missing one does the most harm.
void run_lanes(Lanes lanes) {
  std::shuffle(lanes.begin(), lanes.end(), random());
  for (auto found = lanes.begin(); (found = std::find_if(lanes.begin(), lanes.end(), can_advance)) != lanes.end();) {
    for (Lane& lane = **found; can_advance(*found); ++lane.done) {
      if (lane.left.front().work) lane.left.front().work();
      lane.left.pop_front();
    }
  }
}

}  // namespace
}  // namespace vit::emulator

using namespace vit::emulator;

// NOLINTBEGIN(readability-identifier-naming): the real headers name these
struct CUstream_st {
  std::shared_ptr<Lane> live = std::make_shared<Lane>();
  std::shared_ptr<Lane> captured;  // while it is part of a capture

  Lane& lane() const { return captured ? *captured : *live; }
  Mark end() const { return {captured ? captured : live, lane().done + lane().left.size()}; }
};

struct CUevent_st {
  bool timed;
  Mark mark;
  double milliseconds = 0;
};

struct CUgraph_st {
  Lanes lanes;  // the origin's comes first
};

struct CUgraphExec_st : CUgraph_st {};
// NOLINTEND(readability-identifier-naming)

namespace {

double milliseconds = 0;  // of all work that has been issued
std::set<cudaStream_t> streams;
std::unique_ptr<CUgraph_st> capture;

CUstream_st& known(cudaStream_t stream) {
  require(streams.contains(stream), "work goes to the default stream, or to one that does not exist");
  return *stream;
}

void join_capture(CUstream_st& stream) {
  stream.captured = capture->lanes.emplace_back(std::make_shared<Lane>(Lane{.captured = true}));
}

bool in_this_capture(const std::shared_ptr<Lane>& lane) {
  return capture && std::find(capture->lanes.begin(), capture->lanes.end(), lane) != capture->lanes.end();
}

}  // namespace

void vit::emulator::enqueue(cudaStream_t stream, const std::string& kind, std::function<void()> work) {
  require(!capture || known(stream).captured, "during a capture, work goes to a stream that has not joined it");
  count_issued(kind);
  spend(0.001);
  if (setting("EMULATED_DRY", 0) != 0) work = [] {};
  known(stream).lane().left.push_back({std::move(work)});
}

void vit::emulator::count_issued(const std::string& kind) { count(capture ? "captured_" + kind : kind); }

void vit::emulator::spend(double more) { milliseconds += more; }

bool vit::emulator::others_are_busy(cudaStream_t stream) {
  const auto is_busy = [&](cudaStream_t other) { return other != stream && !other->live->left.empty(); };
  return std::any_of(streams.begin(), streams.end(), is_busy);
}

void vit::emulator::require_no_capture(const char* call) {
  if (capture) reject(std::string(call) + " during a capture");
}

void vit::emulator::finish_all() {
  Lanes lanes;
  for (cudaStream_t stream : streams) lanes.push_back(stream->live);
  open_device_memory(true);
  run_lanes(lanes);
  open_device_memory(false);
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  require(flags == cudaStreamNonBlocking, "a stream is tied to the default one");
  streams.insert(*stream = new CUstream_st);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  finish_all();
  streams.erase(&known(stream));
  delete stream;
  return cudaSuccess;
}

// Not ready the first time, so that the caller's waiting loop runs too.
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  require_no_capture("cudaStreamQuery");
  static bool asked = false;
  if (known(stream).live->left.empty()) return cudaSuccess;
  asked = !asked;
  if (asked) return cudaErrorNotReady;
  finish_all();
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{.timed = flags != cudaEventDisableTiming};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->mark = known(stream).end();
  event->milliseconds = milliseconds;
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* elapsed, cudaEvent_t start, cudaEvent_t end) {
  for (cudaEvent_t event : {start, end}) {
    require(event->timed && event->mark.lane && event->mark.lane->done >= event->mark.items,
            "an event is timed that has no timing, or has not happened yet");
  }
  count("timing");
  *elapsed = static_cast<float>(end->milliseconds - start->milliseconds);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const Mark& mark = event->mark;
  require(mark.lane != nullptr, "a stream waits for an event that was never recorded");
  require(mark.lane->captured ? in_this_capture(mark.lane) : !known(stream).captured,
          "an event crosses the edge of a capture");
  if (mark.lane->captured && !known(stream).captured) join_capture(*stream);
  known(stream).lane().left.push_back({.awaited = mark});
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  require_no_capture("cudaStreamBeginCapture");
  capture = std::make_unique<CUgraph_st>();
  join_capture(known(stream));
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  require(capture && known(stream).captured == capture->lanes.front(), "a capture ends where it did not begin");
  const std::deque<Item>& origin = stream->captured->left;
  for (cudaStream_t other : streams) {
    const Mark end = other->end();
    const auto joins = [&](const Item& item) {
      return item.awaited.lane == end.lane && item.awaited.items == end.items;
    };
    require(other == stream || !other->captured || std::any_of(origin.begin(), origin.end(), joins),
            "a capture ends before a forked stream has rejoined it");
  }
  for (cudaStream_t other : streams) other->captured = nullptr;
  *graph = capture.release();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long /*flags*/) {
  *ready = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

// Each launch runs copies of the recorded items, with the arguments that they had then.
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  require_no_capture("cudaGraphLaunch");
  enqueue(stream, "graph", [recorded = graph->lanes] {
    std::vector<Lane> saved;
    for (const auto& lane : recorded) saved.push_back(*lane);
    run_lanes(recorded);
    for (std::size_t i = 0; i < saved.size(); ++i) *recorded[i] = saved[i];
  });
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  delete graph;
  return cudaSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
