#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <vector>

#include "kernels/range.hpp"

namespace vit {

// Calls work(0) to work(count - 1), on this thread and `threads` - 1 others. Items differ in size, so each thread
// takes the next one when it is free.
inline void on_threads(Index count, Index threads, const std::function<void(Index)>& work) {
  std::atomic<Index> next = 0;
  const auto take_turns = [&] {
    try {
      for (Index i = next++; i < count; i = next++) work(i);
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> others;
  for (Index i = 1; i < std::min(threads, count); ++i) others.push_back(std::async(std::launch::async, take_turns));
  take_turns();
  for (std::future<void>& other : others) other.get();
}

}  // namespace vit
