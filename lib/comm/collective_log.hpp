// What this process has asked of each of its groups, whatever carries the traffic. When a job hangs, the ranks compare
// their collective logs to find who is missing. Only the thread that communicates may use any of this.
#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "kernels/range.hpp"

namespace vit {

class CollectiveLog;

// A group's collective with this number, counted from 1. Number 0 stands for its latest exchange of messages.
struct Call {
  const CollectiveLog* log = nullptr;
  Index number = 0;
};

class CollectiveLog {
 public:
  // `name` is one word, and the same on all of `ranks`, which are listed by their place in the group.
  CollectiveLog(std::string name, std::vector<int> ranks);
  CollectiveLog(const CollectiveLog&) = delete;
  CollectiveLog& operator=(const CollectiveLog&) = delete;
  ~CollectiveLog();

  Call note_collective(const char* kind) {
    kinds_[++collectives_ % kinds_.size()] = kind;
    return {this, collectives_};
  }

  Call note_message(int peer) {
    ++messages_[peer];
    return {this, 0};
  }

  // This process's side of the comparison, for the rank that asks.
  static std::string answer(int asker);

  // What `rank` is waiting for and who holds it up, from the answers of those ranks that gave one.
  static std::string explain_hang(int rank, int ranks, const std::map<int, std::string>& answers);

 private:
  std::string describe(Index number) const;
  std::vector<int> missing(Index number, int rank, const std::map<int, std::string>& answers) const;
  Index first_unmatched(const std::map<int, std::string>& answers) const;

  std::string name_;
  std::vector<int> ranks_;
  Index collectives_ = 0;
  std::array<const char*, 1024> kinds_{};  // of the latest ones
  std::vector<Index> messages_;            // sent to or received from each member
};

// While it lives, this process is waiting for the call.
class Awaiting {
 public:
  explicit Awaiting(Call call);
  Awaiting(const Awaiting&) = delete;
  Awaiting& operator=(const Awaiting&) = delete;
  ~Awaiting();
};

}  // namespace vit
