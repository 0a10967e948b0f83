// Runs a grid. Each thread goes on until it has to wait, and blocks, warps and lanes take their turns in a new random
// order each time. Without a barrier, some thread therefore reads too early or writes too soon.
#include "tests/cuda/emulator/simt.hpp"

#include <algorithm>
#include <deque>
#include <numeric>

#include "tests/cuda/emulator/fiber.hpp"
#include "tests/cuda/emulator/machine.hpp"

// The linker's names for the ends of the section.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" [[gnu::weak]] char __start_vit_shared, __stop_vit_shared;
// NOLINTEND(bugprone-reserved-identifier)

namespace vit::emulator {
namespace {

constexpr unsigned kWarp = 32;

enum class State : std::uint8_t { ready, in_warp, at_barrier, done };

const std::function<void()>* running = nullptr;

struct Thread {
  State state = State::ready;
  std::uint64_t given = 0;
  std::uint64_t taken = 0;
  unsigned distance = 0;
  Fiber fiber{[this] {
    (*running)();
    state = State::done;
  }};
};

std::deque<Thread> threads;
std::vector<bool> fenced;  // for each thread of the block

std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random());
  return order;
}

// Until each of its lanes is at a barrier or done.
void run_warp(unsigned first) {
  const std::vector<unsigned> lanes = shuffled(kWarp);
  for (;;) {
    unsigned waiting = 0;
    for (const unsigned lane : lanes) {
      Thread& thread = threads[position.thread.x = first + lane];
      if (thread.state == State::ready) thread.fiber.resume();
      waiting += thread.state == State::in_warp ? 1 : 0;
    }
    if (waiting == 0) return;
    require(waiting == kWarp, "a shuffle names lanes that do not take part");
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      Thread& thread = threads[first + lane];
      thread.taken = threads[first + (lane ^ thread.distance)].given;
      thread.state = State::ready;
    }
  }
}

void run_block(unsigned size) {
  while (threads.size() < size) threads.emplace_back();
  fenced.assign(size, false);
  std::fill(&__start_vit_shared, &__stop_vit_shared, '\xFF');
  for (unsigned done = 0; done < size;) {
    for (unsigned i = 0; i < size; ++i) threads[i].state = State::ready;
    for (const unsigned warp : shuffled(size / kWarp)) run_warp(warp * kWarp);
    done =
        std::count_if(threads.begin(), threads.begin() + size, [](const Thread& t) { return t.state == State::done; });
    require(done == 0 || done == size, "only some threads of a block reach a barrier");
  }
}

}  // namespace

Position position;

cudaError_t enqueue_kernel(const cudaLaunchConfig_t& config, std::function<void()> kernel) {
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  require(grid.x > 0 && grid.x < 1U << 31U && block.x > 0 && block.x <= 1024, "a launch is empty or too large");
  require(grid.y * grid.z * block.y * block.z == 1 && block.x % kWarp == 0 && config.dynamicSmemBytes == 0,
          "only rows of whole warps, with static shared memory, are emulated");
  enqueue(config.stream, "kernel", [grid, block, kernel = std::move(kernel)] {
    running = &kernel;
    position.grid = grid;
    position.block_size = block;
    for (const unsigned index : shuffled(grid.x)) {
      position.block.x = index;
      run_block(block.x);
    }
  });
  return cudaSuccess;
}

void fence() { fenced[position.thread.x] = true; }

unsigned increment(unsigned* counter, unsigned most) {
  require(std::find(fenced.begin(), fenced.end(), false) == fenced.end(),
          "a block signals before all its threads have fenced");
  const unsigned before = *counter;
  *counter = before >= most ? 0 : before + 1;
  return before;
}

void meet_block() {
  Thread& thread = threads[position.thread.x];
  thread.state = State::at_barrier;
  thread.fiber.pause();
}

std::uint64_t swap_in_warp(unsigned mask, std::uint64_t bits, unsigned distance) {
  require(mask == ~0U && distance < kWarp, "only shuffles of a whole warp are emulated");
  Thread& thread = threads[position.thread.x];
  thread.state = State::in_warp;
  thread.given = bits;
  thread.distance = distance;
  thread.fiber.pause();
  return thread.taken;
}

}  // namespace vit::emulator
