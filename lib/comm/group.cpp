#include "lib/comm/group.hpp"

#include <utility>

#include "lib/comm/rounds.hpp"

namespace vit {

const char* Collective::name() const {
  return std::array{"all_reduce", "all_gather", "reduce_scatter"}.at(static_cast<std::size_t>(kind));
}

void Pending::wait() {
  if (transport_ == nullptr) return;
  const Awaiting awaiting(call_);
  std::exchange(transport_, nullptr)->wait(ticket_);
}

void Pending::wait_for_receives() {
  const Awaiting awaiting(call_);
  if (transport_ != nullptr && !transport_->wait_for_receives(ticket_)) wait();
}

Pending Group::start(const Collective& collective) {
  assert(collective.data.dense() || size_ == 1);
  if (size_ == 1 || collective.data.size() == 0) return {};
  bytes_sent_ += sent_bytes(collective, size_, index_);
  if (transport_ == nullptr) return {};
  const Call call = log_ ? log_->note_collective(collective.name()) : Call{};
  return {*transport_, transport_->start(collective), call};
}

Pending Group::start(std::span<const Message> messages) {
  Call call;
  for (const Message& message : messages) {
    if (log_) call = log_->note_message(message.peer);
    if (message.direction == Message::Direction::send) bytes_sent_ += message.data.bytes();
  }
  return transport_ != nullptr ? Pending(*transport_, transport_->start(messages), call) : Pending();
}

}  // namespace vit
