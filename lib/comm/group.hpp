#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "kernels/interface.hpp"
#include "kernels/tensor.hpp"
#include "lib/comm/collective_log.hpp"

namespace vit {

// Every collective works in place, on a dense tensor that has the same shape on all members. Sums of 16-bit floats
// are added in f32 and rounded whenever they travel. An all_reduce leaves the same bits on every member.
struct Collective {
  enum class Kind : std::uint8_t { all_reduce, all_gather, reduce_scatter };

  Kind kind;
  Tensor data;
  Index unit = 1;  // all_gather and reduce_scatter: members have shares of the rows, in units of this many

  Range piece(int members, int member) const {
    return Range{0, unit > 0 ? data.rows / unit : 0}.share(members, member).scaled(unit);
  }

  bool sums() const { return kind != Kind::all_gather; }
  bool gathers() const { return kind != Kind::reduce_scatter; }
  const char* name() const;
};

inline Collective all_reduce(Tensor data) { return {Collective::Kind::all_reduce, data}; }
inline Collective all_gather(Tensor data, Index unit) { return {Collective::Kind::all_gather, data, unit}; }
inline Collective reduce_scatter(Tensor data, Index unit) { return {Collective::Kind::reduce_scatter, data, unit}; }

// One side of a message between two members. Messages between a pair match in order.
struct Message {
  enum class Direction : std::uint8_t { send, receive };

  Direction direction;
  int peer;
  Tensor data;  // dense
};

// Carries a group's traffic over one library. Each start returns a ticket, which is waited on once.
class Transport : public Interface {
 public:
  virtual int start(const Collective& collective) = 0;
  virtual int start(std::span<const Message> messages) = 0;
  virtual void wait(int ticket) = 0;

  // Waits for an exchange's receives alone, and leaves the ticket open. Returns false at once if the library cannot.
  virtual bool wait_for_receives(int /*ticket*/) { return false; }

  // Called between operations, for a library whose traffic moves only while it is being called.
  virtual void advance() {}
};

// Traffic under way. Its tensors must be left alone until `wait` returns.
class [[nodiscard]] Pending {
 public:
  Pending() = default;
  Pending(Transport& transport, int ticket, Call call) : transport_(&transport), ticket_(ticket), call_(call) {}

  void wait();
  void wait_for_receives();  // of an exchange, whose sends may travel on until `wait`

 private:
  Transport* transport_ = nullptr;
  int ticket_ = 0;
  Call call_;
};

// The ranks along some mesh axes, numbered by coordinate. All of them must issue its collectives in one order.
// Any number may be under way, and each member may wait for them in an order of its own.
class Group {
 public:
  // Without a transport it only counts, which serves a group of one and a dry run.
  Group(int size, int index, Transport* transport, std::unique_ptr<CollectiveLog> log = nullptr)
      : size_(size), index_(index), transport_(transport), log_(std::move(log)) {}

  int size() const { return size_; }
  int index() const { return index_; }
  Index bytes_sent() const { return bytes_sent_; }
  void reset_count() { bytes_sent_ = 0; }

  // This member's rows of an all_gather or a reduce_scatter.
  Tensor piece(const Collective& collective) const {
    return collective.data.row_range(collective.piece(size_, index_));
  }

  Pending start(const Collective& collective);
  Pending start(std::span<const Message> messages);  // as one exchange, so that their order cannot deadlock
  void run(const Collective& collective) { start(collective).wait(); }

 private:
  int size_;
  int index_;
  Transport* transport_;
  std::unique_ptr<CollectiveLog> log_;  // lets the watchdog name this group
  Index bytes_sent_ = 0;
};

}  // namespace vit
