#include "lib/pipeline/stage.hpp"

#include <map>

#include "tests/support/catch.hpp"

namespace vit::test {
namespace {

// Carries nothing, and knows which mailboxes are in use. A tensor's rows give its mailbox.
class Post final : public Transport {
 public:
  int start(const Collective& /*collective*/) override { throw std::logic_error("a pipeline has no collectives"); }

  int start(std::span<const Message> messages) override {
    for (const Message& message : messages) {
      REQUIRE(!is_in_use(message.data.rows));
      under_way_.emplace(tickets_, Letter{message});
    }
    ++open_tickets;
    return tickets_++;
  }

  void wait(int ticket) override {
    std::erase_if(under_way_, [&](const auto& entry) {
      if (entry.first != ticket) return false;
      blocking_sends += is_send(entry.second) && !entry.second.saw_a_task ? 1 : 0;
      return true;
    });
    --open_tickets;
  }

  bool wait_for_receives(int ticket) override {
    std::erase_if(under_way_, [&](const auto& entry) { return entry.first == ticket && !is_send(entry.second); });
    return true;
  }

  void note(const StageTask& task) {
    REQUIRE((task.kind == StageTask::Kind::backward_weight || !is_in_use(task.mailbox)));
    REQUIRE(blocking_sends == 0);  // only those after the last task may be
    for (auto& [ticket, letter] : under_way_) letter.saw_a_task = true;
  }

  int open_tickets = 0;
  int blocking_sends = 0;

 private:
  struct Letter {
    Message message;
    bool saw_a_task = false;
  };

  static bool is_send(const Letter& letter) { return letter.message.direction == Message::Direction::send; }

  bool is_in_use(Index mailbox) const {
    return std::any_of(under_way_.begin(), under_way_.end(),
                       [&](const auto& entry) { return entry.second.message.data.rows == mailbox; });
  }

  std::multimap<int, Letter> under_way_;  // by ticket
  int tickets_ = 0;
};

TEST_CASE("every send travels during the next task, and no mailbox is used while it travels", "[pipeline]") {
  using enum PipelineKind;
  for (const PipelineKind kind : {gpipe, one_f_one_b, interleaved, zero_bubble}) {
    for (const auto& [stages, microbatches] : {std::pair{2, 1}, {2, 5}, {3, 2}, {4, 8}, {7, 16}}) {
      const PipelineShape shape{stages, kind == interleaved ? 3 : 1, microbatches};
      for (const Schedule& schedule : {training_schedule(kind, shape), evaluation_schedule(shape)}) {
        for (int stage = 0; stage < stages; ++stage) {
          Post post;
          Group pipeline(stages, stage, &post);
          run_stage(
              schedule[stage], pipeline, [](const Transfer& transfer) { return Tensor{.rows = transfer.mailbox}; },
              [&](const StageTask& task) { post.note(task); });
          CHECK(post.open_tickets == 0);
        }
      }
    }
  }
}

}  // namespace
}  // namespace vit::test
