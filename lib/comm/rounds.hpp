// Collectives as rounds of messages, for MPI. Open MPI's non-blocking ones send whole tensors up a tree and cannot add
// 16-bit floats, and its blocking ones can be neither overlapped nor watched.
//
// In a round, a team of up to eight members exchange their pieces directly, so every link carries data both ways. A
// larger group takes several levels of teams, whose sizes multiply to its own. Neighbours form the first teams, which
// move the most data, because neighbours are the likeliest to share a host. A reduce-scatter goes down the levels, an
// all-gather comes back up, and an all-reduce does both.
#pragma once

#include <vector>

#include "lib/comm/group.hpp"

namespace vit {

// The size of the first level's teams. It is above eight only if `members` has no smaller prime factor.
int team_size(int members);
int count_levels(int members);

// In elements. An all-reduce is cut into pieces too, without regard to its rows.
Index longest_piece(const Collective& collective, int members);

// What a member sends in all rounds. Pieces travel padded to the longest in an all-reduce and in a group with several
// levels, so there all members send the same.
Index sent_bytes(const Collective& collective, int members, int member);

// One member's rounds for a part of every piece. A collective goes in chunks so that its buffers stay small.
class Chunk {
 public:
  static Index count(const Collective& collective, int members);

  // `buffer` is grown as needed, and must be left alone until the last round has ended.
  Chunk(const Collective& collective, int members, int member, Index number, std::vector<std::byte>& buffer);

  // Call it first, and then whenever the messages that it gave have all ended. Returns false after the last round.
  bool next_round(std::vector<Message>& messages);

 private:
  struct Teammate {
    int member;
    Range elements;
  };
  struct Round {
    bool sums;  // the teammates' values of `own`; or else it sends them `own`, and gets theirs
    Range own;
    std::vector<Teammate> teammates;
  };

  Range piece(int member) const;
  Range slot(int member) const;
  void plan_rounds();
  void copy_pieces(bool into_slots, bool own_only) const;
  Tensor addend(const Round& round, std::size_t teammate) const;
  void add_up(const Round& round) const;

  Collective collective_;
  int members_;
  int member_;
  Range part_;  // of each piece
  bool in_slots_;
  Tensor row_;  // that the rounds work on: the tensor's elements, or a copy of the pieces in slots of equal length
  Tensor addends_;
  Tensor total_;  // f32, for sums of 16-bit floats
  std::vector<Round> rounds_;
  std::size_t started_ = 0;
};

}  // namespace vit
