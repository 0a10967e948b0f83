#pragma once

#include <ucontext.h>

#include <deque>
#include <exception>
#include <functional>

namespace vit {

// Runs several calls of one function on this thread, each on a stack of its own. They take turns in a fixed order,
// and a turn ends only where the function yields, so nothing needs a lock and every run is the same.
class Fibers {
 public:
  // Returns once work(0) to work(count - 1) have. If one throws, the others are unwound and the error is passed on.
  void run(int count, const std::function<void(int)>& work);

  // Lets each of the others have a turn. It does nothing outside `run`.
  void yield();

  int index() const { return index_; }  // of the one whose turn it is
  int count() const { return count_; }

 private:
  struct Fiber {
    ucontext_t context{};
    bool finished = false;
  };

  static void enter();

  std::deque<Fiber> fibers_;  // which must not move
  ucontext_t caller_{};
  const std::function<void(int)>* work_ = nullptr;
  std::exception_ptr failure_;
  int index_ = 0;
  int count_ = 1;
};

}  // namespace vit
