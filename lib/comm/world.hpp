#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lib/comm/groups.hpp"

namespace vit {

// The ranks of a job, for what they settle in host memory: errors, hosts and files. Tensors go through groups.
// A process that no launcher started is a world of one, and never starts MPI.
class World {
 public:
  World();               // at most once in a process
  static World alone();  // whatever has launched it
  World(World&& other) noexcept;
  World& operator=(World&& other) = delete;
  ~World();

  int rank() const { return rank_; }
  int size() const { return size_; }

  // MPI counts with an int, so a longer tensor travels in chunks of this many elements.
  static constexpr Index kChunk = Index{1} << 30U;
  Connect connector(Index chunk = kChunk) const;

  // The first `count` ranks as a world of their own. Only they call this.
  World first(int count) const;

  // Runs `work`, which must not communicate. If it throws on any rank, all throw the first such rank's error: an
  // InputError if it was one, and a RunError otherwise.
  void run_or_fail_on_all_ranks(const std::function<void()>& work) const;

  // Runs `work`, which may communicate. InputError and RunError pass. Any other error is this rank's alone, and ends
  // the job here, while the memory of traffic under way still exists.
  static void guard(const std::function<void()>& work);

  void max(std::span<Index> values) const;
  void broadcast(std::string& text) const;                                                 // rank 0's
  std::vector<std::vector<Index>> gather_on_host(const std::vector<Index>& values) const;  // equally long everywhere
  std::vector<std::string> gather(const std::string& text) const;                          // on rank 0
  void send(int to, std::span<const float> values, Index chunk = kChunk) const;
  void receive(int from, std::span<float> values, Index chunk = kChunk) const;

 private:
  struct Communicator;
  explicit World(std::unique_ptr<Communicator> communicator);

  std::unique_ptr<Communicator> communicator_;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace vit
