#include "lib/comm/rounds.hpp"

#include <cstring>
#include <functional>

#include "kernels/cpu/kernels.hpp"

namespace vit {
namespace {

using Kind = Collective::Kind;

constexpr int kMostTeam = 8;
constexpr Index kChunkBytes = Index{1} << 20U;  // with its addends, it fits a core's cache

bool has_levels(int members) { return team_size(members) < members; }

// The elements whose result a member holds after a reduce-scatter. The first member's are the most.
Range piece_of(const Collective& collective, int members, int member) {
  if (collective.kind != Kind::all_reduce) return collective.piece(members, member).scaled(collective.data.cols);
  const Index size = collective.data.size();
  return Range{0, size}.overlap(Range{member, member + 1}.scaled(ceil_div(size, members)));
}

}  // namespace

int team_size(int members) {
  if (members <= kMostTeam) return members;
  int size = 1;
  for (int factor = 2; members > 1 && (size == 1 || size * factor <= kMostTeam);) {
    if (members % factor == 0) {
      size *= factor;
      members /= factor;
    } else {
      ++factor;
    }
  }
  return size;
}

int count_levels(int members) { return members == 1 ? 0 : 1 + count_levels(members / team_size(members)); }

Index longest_piece(const Collective& collective, int members) { return piece_of(collective, members, 0).size(); }

Index sent_bytes(const Collective& collective, int members, int member) {
  const Index element = size_of(collective.data.dtype);
  if (collective.kind == Kind::all_reduce || has_levels(members))
    return (collective.kind == Kind::all_reduce ? 2 : 1) * element * (members - 1) * longest_piece(collective, members);
  const Index own = piece_of(collective, members, member).size();
  return element * (collective.sums() ? collective.data.size() - own : own * (members - 1));
}

Index Chunk::count(const Collective& collective, int members) {
  return ceil_div(longest_piece(collective, members), ceil_div(kChunkBytes / size_of(collective.data.dtype), members));
}

Chunk::Chunk(const Collective& collective, int members, int member, Index number, std::vector<std::byte>& buffer)
    : collective_(collective),
      members_(members),
      member_(member),
      part_(Range{0, longest_piece(collective, members)}.share(count(collective, members), number)),
      in_slots_(has_levels(members) ||
                (collective.kind == Kind::all_reduce && piece(members - 1).size() < part_.size())),
      row_(collective.data.reshaped(1, collective.data.size())) {
  plan_rounds();
  const DType dtype = row_.dtype;
  const Round& first = rounds_.front();  // of the sums, it has the most addends
  const Index own = first.sums ? first.own.size() : 0;
  Tensor slots{nullptr, dtype, 1, in_slots_ ? members * part_.size() : 0};
  addends_ = {nullptr, dtype, 1, own * std::ssize(first.teammates)};
  total_ = {nullptr, DType::f32, 1, size_of(dtype) == 2 ? own : 0};
  buffer.resize(std::max(std::ssize(buffer), total_.bytes() + addends_.bytes() + slots.bytes()));
  total_.data = buffer.data();
  addends_.data = total_.data + total_.bytes();
  slots.data = addends_.data + addends_.bytes();
  if (in_slots_) row_ = slots;
}

Range Chunk::piece(int member) const {
  const Range whole = piece_of(collective_, members_, member);
  return whole.overlap({whole.begin + part_.begin, whole.begin + part_.end});
}

// Slots are in such an order that what a member is left with at each level is contiguous.
Range Chunk::slot(int member) const {
  Range left{0, members_ * part_.size()};
  for (int members = members_; members > 1;) {
    const int size = team_size(members);
    left = left.share(size, member % size);
    member /= size;
    members /= size;
  }
  return left;
}

void Chunk::plan_rounds() {
  std::vector<Round> levels;
  Range left{0, members_ * part_.size()};
  for (int stride = 1; stride < members_;) {
    const int size = team_size(members_ / stride);
    const int own = member_ / stride % size;
    const auto elements = [&](int place) { return in_slots_ ? left.share(size, place) : piece(place); };
    Round& round = levels.emplace_back(Round{true, elements(own)});
    for (int ahead = 1; ahead < size; ++ahead) {  // so that the members do not all send to the same one first
      const int place = (own + ahead) % size;
      round.teammates.push_back({member_ + (place - own) * stride, elements(place)});
    }
    left = round.own;
    stride *= size;
  }
  if (collective_.sums()) rounds_ = levels;
  for (auto level = levels.rbegin(); collective_.gathers() && level != levels.rend(); ++level)
    rounds_.push_back({false, level->own, std::move(level->teammates)});
}

bool Chunk::next_round(std::vector<Message>& messages) {
  using enum Message::Direction;
  if (started_ == 0 && in_slots_) copy_pieces(true, !collective_.sums());
  if (started_ > 0 && rounds_[started_ - 1].sums) add_up(rounds_[started_ - 1]);
  if (started_ == rounds_.size()) {
    if (in_slots_) copy_pieces(false, !collective_.gathers());
    return false;
  }
  const Round& round = rounds_[started_++];
  messages.clear();
  for (std::size_t i = 0; i < round.teammates.size(); ++i) {
    const auto& [member, elements] = round.teammates[i];
    messages.push_back({receive, member, round.sums ? addend(round, i) : row_.col_range(elements)});
    messages.push_back({send, member, row_.col_range(round.sums ? elements : round.own)});
  }
  std::erase_if(messages, [](const Message& message) { return message.data.cols == 0; });
  return true;
}

void Chunk::copy_pieces(bool into_slots, bool own_only) const {
  const Index element = size_of(row_.dtype);
  for (int member = own_only ? member_ : 0; member < (own_only ? member_ + 1 : members_); ++member) {
    std::byte* in_tensor = collective_.data.data + piece(member).begin * element;
    std::byte* in_slot = row_.col_range(slot(member)).data;
    const Index bytes = piece(member).size() * element;
    std::memcpy(into_slots ? in_slot : in_tensor, into_slots ? in_tensor : in_slot, bytes);
    if (into_slots) std::memset(in_slot + bytes, 0, part_.size() * element - bytes);
  }
}

Tensor Chunk::addend(const Round& round, std::size_t teammate) const {
  return addends_.col_range(
      Range{static_cast<Index>(teammate), static_cast<Index>(teammate) + 1}.scaled(round.own.size()));
}

// The order is fixed, so timing changes no bit. A 16-bit sum is kept in f32 until its last addend.
void Chunk::add_up(const Round& round) const {
  const Tensor own = row_.col_range(round.own);
  Tensor sum = own;
  for (std::size_t i = 0; i < round.teammates.size(); ++i) {
    const Tensor term = addend(round, i);
    if (own.dtype == DType::f64) {
      auto* values = own.row<double>(0);
      std::transform(values, values + own.cols, term.row<double>(0), values, std::plus());
      continue;
    }
    const bool rounds = own.dtype == DType::f32 || i + 1 == round.teammates.size();
    const Tensor next = rounds ? own : total_.col_range({0, own.cols});
    cpu::copy({.from = term, .to = next, .plus = sum}, {0, 1});
    sum = next;
  }
}

}  // namespace vit
