#include <cmath>
#include <map>
#include <set>

#include "lib/pipeline/timeline.hpp"
#include "tests/support/catch.hpp"

namespace vit::test {
namespace {

using enum StageTask::Kind;

// Plays a schedule on labels in place of tensors. A message moves only when both stages stand at its exchange, and a
// stage leaves an exchange only when all of its messages have moved.
class Walk {
 public:
  Walk(const Schedule& schedule, const PipelineShape& shape)
      : schedule_(schedule), shape_(shape), stages_(shape.stages) {}

  // Returns the tasks that ran, or throws what went wrong.
  std::size_t run() {
    for (bool moved = true; moved;) {
      moved = false;
      for (int stage = 0; stage < shape_.stages; ++stage) moved |= advance(stage);
    }
    for (int stage = 0; stage < shape_.stages; ++stage) require(current(stage) == nullptr, "deadlock");
    return done_.size();
  }

 private:
  using Label =
      std::tuple<StageTask::Kind, int, int>;  // of the task that made it: kind, microbatch, position in the model

  struct Stage {
    std::size_t step = 0;
    std::set<const Transfer*> moved;
    std::map<int, Label> mailboxes, tapes, stashes;
  };

  static void require(bool condition, const char* what) {
    if (!condition) throw std::logic_error(what);
  }

  const Step* current(int stage) const {
    return stages_[stage].step < schedule_[stage].steps.size() ? &schedule_[stage].steps[stages_[stage].step] : nullptr;
  }

  bool advance(int stage) {
    const Step* step = current(stage);
    if (step == nullptr) return false;
    bool moved = false;
    for (const Transfer& transfer : step->exchange) moved |= try_send(stage, transfer);
    if (stages_[stage].moved.size() < step->exchange.size()) return moved;
    std::set<int> busy;
    for (const Transfer& transfer : step->exchange)
      require(busy.insert(transfer.mailbox).second, "a mailbox is used twice in one exchange");
    for (const StageTask& task : step->tasks) execute(stage, task);
    stages_[stage].moved.clear();
    ++stages_[stage].step;
    return true;
  }

  bool try_send(int stage, const Transfer& send) {
    if (send.direction != Message::Direction::send || stages_[stage].moved.contains(&send) ||
        current(send.stage) == nullptr)
      return false;
    Stage& peer = stages_[send.stage];
    for (const Transfer& receive : current(send.stage)->exchange) {
      if (receive.direction == send.direction || receive.stage != stage || !peer.moved.insert(&receive).second)
        continue;
      require(receive.microbatch == send.microbatch, "the two ends disagree on a message's size");
      peer.mailboxes[receive.mailbox] = stages_[stage].mailboxes.at(send.mailbox);
      return stages_[stage].moved.insert(&send).second;
    }
    return false;
  }

  void execute(int index, const StageTask& task) {
    Stage& stage = stages_[index];
    const StageSchedule& counts = schedule_[index];
    const int position = task.chunk * shape_.stages + index;
    const Label own{task.kind, task.microbatch, position};
    require(done_.insert(own).second, "a task runs twice");
    if (task.kind == backward_weight)
      return require(stage.stashes.at(task.stash) == Label{backward_input, task.microbatch, position}, "wrong stash");
    require(task.tape < counts.tapes && task.mailbox < counts.mailboxes, "a buffer is out of range");
    const int source = task.kind == forward ? position - 1 : position + 1;
    if (0 <= source && source < shape_.stages * shape_.chunks)
      require(stage.mailboxes.at(task.mailbox) == Label{task.kind, task.microbatch, source}, "wrong input");
    stage.mailboxes[task.mailbox] = own;
    if (task.kind == forward) stage.tapes[task.tape] = own;
    require(stage.tapes.at(task.tape) == Label{forward, task.microbatch, position}, "wrong tape");
    if (task.kind == backward_input) stage.stashes[task.stash] = own;
    require(task.kind != backward_input || task.stash < counts.stashes, "a stash is out of range");
  }

  const Schedule& schedule_;
  PipelineShape shape_;
  std::vector<Stage> stages_;
  std::set<Label> done_;
};

template <class Visit>
void for_each_shape(int most_chunks, const Visit& visit) {
  for (int stages = 1; stages <= 8; ++stages) {
    for (int chunks = 1; chunks <= most_chunks; ++chunks) {
      for (int microbatches = 1; microbatches <= 16; ++microbatches) {
        INFO(stages << " stages, " << chunks << " chunks, " << microbatches << " microbatches");
        visit(PipelineShape{stages, chunks, microbatches});
      }
    }
  }
}

TEST_CASE("no schedule deadlocks with unbuffered sends, or overwrites what it still needs", "[pipeline]") {
  using enum PipelineKind;
  for (const PipelineKind kind : {gpipe, one_f_one_b, interleaved, zero_bubble}) {
    for_each_shape(kind == interleaved ? 4 : 1, [&](const PipelineShape& shape) {
      const auto forwards = static_cast<std::size_t>(shape.stages) * shape.chunks * shape.microbatches;
      CHECK(Walk(training_schedule(kind, shape), shape).run() == forwards * (kind == zero_bubble ? 3 : 2));
      CHECK(Walk(evaluation_schedule(shape), shape).run() == forwards);
    });
  }
}

// A stage works for 3 units on each microbatch and chunk. The bubbles are those of Narayanan et al. and of Qi et al.
TEST_CASE("idle time and live microbatches meet the published formulas", "[pipeline]") {
  using enum PipelineKind;
  for_each_shape(4, [](const PipelineShape& shape) {
    const auto [p, v, m] = shape;
    const auto idle = [&](PipelineKind kind) {
      return Timeline(training_schedule(kind, shape)).length - Index{3} * shape.chunks * shape.microbatches;
    };
    if (m % p == 0) CHECK(idle(interleaved) == Index{3} * (p - 1));
    if (v > 1) return;
    CHECK(idle(gpipe) == Index{3} * (p - 1));
    CHECK(idle(one_f_one_b) == Index{3} * (p - 1));
    if (m >= p) CHECK(idle(zero_bubble) == p - 1);
    CHECK(std::abs(Timeline(training_schedule(gpipe, shape)).idle_share() - (p - 1.0) / (m + p - 1)) < 1e-12);
    for (int stage = 0; stage < p; ++stage) {
      CHECK(training_schedule(gpipe, shape)[stage].tapes == m);
      CHECK(training_schedule(one_f_one_b, shape)[stage].tapes == std::min(m, p - stage));
      CHECK(training_schedule(zero_bubble, shape)[stage].tapes == std::min(m, p - stage));
    }
  });
}

}  // namespace
}  // namespace vit::test
