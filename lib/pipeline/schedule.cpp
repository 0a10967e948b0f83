// A schedule starts as each stage's order of tasks. Playing those orders in lock step puts both ends of every transfer
// at the same tick. Stages then meet in one global order, so they cannot deadlock, even with unbuffered sends.
#include "lib/pipeline/schedule.hpp"

#include <map>
#include <optional>
#include <set>
#include <stdexcept>
#include <utility>

#include "lib/pipeline/orders.hpp"

namespace vit {
namespace {

using enum StageTask::Kind;
using enum Message::Direction;

// Lends out the lowest free number.
class Lender {
 public:
  int take() { return free_.empty() ? count_++ : free_.extract(free_.begin()).value(); }
  void give_back(int number) { free_.insert(number); }
  int count() const { return count_; }

 private:
  std::set<int> free_;
  int count_ = 0;
};

class Player {
 public:
  Player(const PipelineShape& shape, std::vector<Order> orders, bool training)
      : shape_(shape),
        orders_(std::move(orders)),
        training_(training),
        stages_(shape.stages),
        schedule_(shape.stages) {}

  Schedule play() {
    std::set<int> awake;  // the stages that may be able to make a move
    for (int stage = 0; stage < shape_.stages; ++stage) awake.insert(stage);
    while (!awake.empty()) {
      tick_.clear();
      for (const int stage : std::exchange(awake, {})) try_next_move(stage);
      for (auto& [stage, step] : tick_) {
        for (StageTask& task : step.tasks) awake.insert({stage, run(stage, task)});
        release_sent(stages_[stage], step);
        schedule_[stage].steps.push_back(step);
      }
    }
    for (int stage = 0; stage < shape_.stages; ++stage) {
      const Stage& state = stages_[stage];
      if (state.next != orders_[stage].size()) throw std::logic_error("the pipeline's stages wait for one another");
      schedule_[stage].tapes = state.tapes.count();
      schedule_[stage].mailboxes = state.mailboxes.count();
      schedule_[stage].stashes = state.stashes.count();
    }
    return schedule_;
  }

 private:
  static constexpr int kNone = -1;

  struct Stage {
    std::size_t next = 0;
    Lender tapes, mailboxes, stashes;
    std::vector<int> sent;                                 // mailboxes whose sends have had no task to travel during
    std::map<std::pair<int, int>, int> tape_of, stash_of;  // by microbatch and chunk
  };

  // A stream, or its gradient, between the chunk at a position in the model and the one after it.
  using Link = std::tuple<bool, int, int>;  // whether it goes forward, the microbatch, the position

  std::optional<Link> link(int stage, const StageTask& task, bool incoming) const {
    const int position = task.chunk * shape_.stages + stage - ((task.kind == forward) == incoming ? 1 : 0);
    if (task.kind == backward_weight || position < 0 || position + 1 >= shape_.stages * shape_.chunks)
      return std::nullopt;
    return Link{task.kind == forward, task.microbatch, position};
  }

  int neighbour(int stage, bool after) const { return (stage + (after ? 1 : shape_.stages - 1)) % shape_.stages; }

  // Adds the stage's next move to this tick, if its inputs are ready.
  void try_next_move(int stage) {
    if (stages_[stage].next == orders_[stage].size()) return;
    Move move = orders_[stage][stages_[stage].next];
    for (const StageTask& task : move) {
      if (const std::optional<Link> input = link(stage, task, true); input && !unsent_.contains(*input)) return;
    }
    for (StageTask& task : move) task.mailbox = fetch_input(stage, task);
    tick_[stage].tasks = move;
    ++stages_[stage].next;
  }

  // Returns the mailbox that the input is in.
  int fetch_input(int stage, const StageTask& task) {
    const std::optional<Link> input = link(stage, task, true);
    if (!input) return kNone;
    const int from = unsent_.extract(*input).mapped();
    const int source = neighbour(stage, task.kind != forward);
    if (source == stage) return from;
    const int to = stages_[stage].mailboxes.take();
    tick_[source].exchange.push_back({send, stage, task.microbatch, from});
    tick_[stage].exchange.push_back({receive, source, task.microbatch, to});
    return to;
  }

  // A mailbox is free again once a task has run since its send, so that the task does not have to wait for the send.
  static void release_sent(Stage& state, const Step& step) {
    for (const Transfer& transfer : step.exchange) {
      if (transfer.direction == send) state.sent.push_back(transfer.mailbox);
    }
    if (step.tasks.empty()) return;
    for (const int mailbox : std::exchange(state.sent, {})) state.mailboxes.give_back(mailbox);
  }

  // Gives the task its buffers, and returns the stage that its result may wake.
  int run(int stage, StageTask& task) {
    Stage& state = stages_[stage];

    const std::pair key{task.microbatch, task.chunk};
    if (task.kind == backward_weight) {
      state.stashes.give_back(task.stash = state.stash_of.at(key));
      return stage;
    }
    if (task.kind == forward) state.tape_of[key] = state.tapes.take();
    task.tape = state.tape_of.at(key);
    if (task.kind != forward || !training_) state.tapes.give_back(task.tape);
    if (task.kind == backward_input) task.stash = state.stash_of[key] = state.stashes.take();

    if (task.mailbox == kNone) task.mailbox = state.mailboxes.take();
    if (const std::optional<Link> output = link(stage, task, false)) {
      unsent_[*output] = task.mailbox;
    } else {
      state.mailboxes.give_back(task.mailbox);
    }
    return neighbour(stage, task.kind == forward);
  }

  PipelineShape shape_;
  std::vector<Order> orders_;
  bool training_;
  std::vector<Stage> stages_;
  std::map<Link, int> unsent_;  // the mailbox that it waits in
  std::map<int, Step> tick_;
  Schedule schedule_;
};

}  // namespace

Schedule training_schedule(PipelineKind kind, const PipelineShape& shape) {
  std::vector<Order> orders(shape.stages);
  for (int stage = 0; stage < shape.stages; ++stage) orders[stage] = training_order(kind, shape, stage);
  return Player(shape, orders, true).play();
}

Schedule evaluation_schedule(const PipelineShape& shape) {
  return Player(shape, std::vector<Order>(shape.stages, forward_order(shape)), false).play();
}

}  // namespace vit
