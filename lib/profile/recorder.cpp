#include "lib/profile/recorder.hpp"

#include <map>

#include "kernels/work.hpp"
#include "lib/comm/rounds.hpp"

namespace vit {
namespace {

class TimedBackend final : public Backend {
 public:
  TimedBackend(Recorder& recorder, Backend& inner) : recorder_(recorder), inner_(inner) {}

  std::string description() const override { return inner_.description(); }
  bool accelerates(Precision precision) const override { return inner_.accelerates(precision); }
  Buffer allocate(Index bytes) override { return inner_.allocate(bytes); }
  bool convolves(DType operands) const override { return inner_.convolves(operands); }
  void autotune(const std::function<void()>& step) override { inner_.autotune(step); }
  Index room_for_data() const override { return inner_.room_for_data(); }

  void run(const Op& op) override {
    const Work work = work_of(op);
    recorder_.time({.kind = Span::Kind::operation, .name = work.name, .flops = work.flops, .bytes = work.bytes},
                   [&] { inner_.run(op); });
  }

 private:
  Recorder& recorder_;
  Backend& inner_;
};

// What it records is the time that traffic takes from computing. The rest of its way is hidden.
class TimedTransport final : public Transport {
 public:
  TimedTransport(Recorder& recorder, std::unique_ptr<Transport> inner, const Place& place, const Axes& axes)
      : recorder_(recorder),
        inner_(std::move(inner)),
        group_(place.mesh().name(axes)),
        size_(place.mesh().size(axes)),
        index_(place.index(axes)),
        is_pipeline_(axes == Axes{Axis::pp}) {}

  int start(const Collective& collective) override {
    return begin({.kind = Span::Kind::traffic,
                  .name = std::string(collective.name()) + " over " + group_,
                  .bytes = static_cast<double>(sent_bytes(collective, size_, index_))},
                 [&] { return inner_->start(collective); });
  }

  int start(std::span<const Message> messages) override {
    Span span{.kind = is_pipeline_ ? Span::Kind::pipeline : Span::Kind::traffic,
              .name = "messages over " + group_,
              .is_call = !messages.empty()};
    for (const Message& message : messages)
      span.bytes += message.direction == Message::Direction::send ? static_cast<double>(message.data.bytes()) : 0;
    return begin(span, [&] { return inner_->start(messages); });
  }

  void wait(int ticket) override {
    const Flight& flight = under_way_.at(ticket);
    recorder_.time(flight.span, [&] { inner_->wait(flight.inner_ticket); });
    under_way_.erase(ticket);
  }

  bool wait_for_receives(int ticket) override {
    const Flight& flight = under_way_.at(ticket);
    bool waited = false;
    recorder_.time(flight.span, [&] { waited = inner_->wait_for_receives(flight.inner_ticket); });
    return waited;
  }

  // Its time goes to the oldest, which is the likeliest to move.
  void advance() override {
    if (!under_way_.empty())
      recorder_.time(
          under_way_.begin()->second.span, [&] { inner_->advance(); }, kWorthRecording);
  }

 private:
  static constexpr double kWorthRecording = 5e-6;

  struct Flight {
    int inner_ticket;  // not unique where there is nothing to carry
    Span span;
  };

  int begin(const Span& span, const std::function<int()>& start) {
    int ticket = 0;
    recorder_.time(span, [&] { ticket = start(); });
    next_ticket_ = under_way_.empty() ? 0 : next_ticket_ + 1;
    under_way_[next_ticket_] = {ticket, {.kind = span.kind, .name = span.name, .is_call = false}};
    return next_ticket_;
  }

  Recorder& recorder_;
  std::unique_ptr<Transport> inner_;
  std::string group_;
  int size_;
  int index_;
  bool is_pipeline_;
  std::map<int, Flight> under_way_;
  int next_ticket_ = 0;
};

}  // namespace

std::unique_ptr<Backend> Recorder::watch(Backend& backend) { return std::make_unique<TimedBackend>(*this, backend); }

Connect Recorder::watch(Connect connect, const Place& place) {
  return [this, connect = std::move(connect), place](const std::vector<int>& ranks) {
    return std::make_unique<TimedTransport>(*this, connect(ranks), place, place.mesh().axes_of(ranks));
  };
}

void Recorder::restart() {
  spans_.clear();
  origin_ = std::chrono::steady_clock::now();
}

void Recorder::time(Span span, const std::function<void()>& work, double least) {
  span.start = now();
  work();
  span.seconds = now() - span.start;
  if (recording_ && span.seconds >= least) spans_.push_back(std::move(span));
}

}  // namespace vit
