#include "lib/parallel/fibers.hpp"

#include <sys/mman.h>

#include <cerrno>
#include <system_error>
#include <utility>
#include <vector>

namespace vit {
namespace {

constexpr std::size_t kStackBytes = std::size_t{8} << 20U;  // as a thread's, since libraries run on it too
constexpr std::size_t kGuardBytes = std::size_t{64} << 10U;

thread_local Fibers* running = nullptr;

// Stacks are kept for the next run. Only the pages that are touched take memory.
stack_t stack_of(std::size_t fiber) {
  static thread_local std::vector<void*> stacks;
  while (stacks.size() <= fiber) {
    void* memory = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (memory == MAP_FAILED || mprotect(memory, kGuardBytes, PROT_NONE) != 0)
      throw std::system_error(errno, std::generic_category(), "could not make a stack for one of parallel.num_slices");
    stacks.push_back(memory);
  }
  return {.ss_sp = static_cast<std::byte*>(stacks[fiber]) + kGuardBytes, .ss_size = kStackBytes - kGuardBytes};
}

void prepare(ucontext_t& context, stack_t stack, void (*start)(), ucontext_t& on_return) {
  getcontext(&context);
  context.uc_stack = stack;
  context.uc_link = &on_return;
  makecontext(&context, start, 0);
}

}  // namespace

void Fibers::run(int count, const std::function<void(int)>& work) {
  if (count == 1) return work(0);
  fibers_.resize(count);
  for (int i = 0; i < count; ++i) {
    prepare(fibers_[i].context, stack_of(i), enter, caller_);
    fibers_[i].finished = false;
  }
  running = this;
  work_ = &work;
  count_ = count;
  for (int left = count; left > 0; index_ = (index_ + 1) % count) {
    Fiber& fiber = fibers_[index_];
    if (fiber.finished) continue;
    swapcontext(&caller_, &fiber.context);
    if (fiber.finished) --left;
  }
  running = nullptr;
  work_ = nullptr;
  index_ = 0;
  count_ = 1;
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Fibers::yield() {
  if (count_ == 1) return;
  swapcontext(&fibers_[index_].context, &caller_);
  if (failure_) std::rethrow_exception(failure_);
}

void Fibers::enter() {
  Fibers& self = *running;
  try {
    if (!self.failure_) (*self.work_)(self.index_);
  } catch (...) {
    self.failure_ = std::current_exception();
  }
  self.fibers_[self.index_].finished = true;
}

}  // namespace vit
