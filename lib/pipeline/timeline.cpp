#include "lib/pipeline/timeline.hpp"

#include <array>
#include <map>
#include <numeric>
#include <stdexcept>

namespace vit {
namespace {

// The times at which a pair of stages posted each of their sends, and each of their receives.
using Channel = std::array<std::vector<Index>, 2>;

struct Stage {
  std::size_t step = 0;
  Index now = 0;
  bool posted = false;
  std::vector<std::pair<const Channel*, std::size_t>> awaited;
};

}  // namespace

Index play(const Schedule& schedule, const std::function<Index(int, std::size_t, Index)>& run) {
  Index length = 0;
  std::map<std::pair<int, int>, Channel> channels;
  std::vector<Stage> states(schedule.size());
  std::vector<int> awake(schedule.size());
  std::iota(awake.begin(), awake.end(), 0);

  while (!awake.empty()) {
    const int stage = awake.back();
    Stage& state = states[stage];
    if (state.step == schedule[stage].steps.size()) {
      awake.pop_back();
      continue;
    }
    const Step& step = schedule[stage].steps[state.step];
    if (!state.posted) {
      state.posted = true;
      for (const Transfer& transfer : step.exchange) {
        const bool sends = transfer.direction == Message::Direction::send;
        Channel& channel = channels[sends ? std::pair(stage, transfer.stage) : std::pair(transfer.stage, stage)];
        state.awaited.emplace_back(&channel, channel[sends ? 0 : 1].size());
        channel[sends ? 0 : 1].push_back(state.now);
        awake.push_back(transfer.stage);
      }
      continue;
    }
    std::erase_if(state.awaited, [&](const auto& message) {
      const auto& [sent, received] = *message.first;
      if (message.second >= std::min(sent.size(), received.size())) return false;
      state.now = std::max({state.now, sent[message.second], received[message.second]});
      return true;
    });
    if (!state.awaited.empty()) {
      awake.pop_back();
      continue;
    }
    state.now = run(stage, state.step, state.now);
    length = std::max(length, state.now);
    state.posted = false;
    ++state.step;
  }
  for (std::size_t stage = 0; stage < schedule.size(); ++stage) {
    if (states[stage].step != schedule[stage].steps.size()) throw std::logic_error("the schedule deadlocks");
  }
  return length;
}

Timeline::Timeline(const Schedule& schedule) : stages(schedule.size()) {
  length = play(schedule, [&](int stage, std::size_t step, Index now) {
    for (const StageTask& task : schedule[stage].steps[step].tasks) {
      const Index start = now;
      now += task.kind == StageTask::Kind::backward ? 2 : 1;
      stages[stage].push_back({task, {start, now}});
    }
    return now;
  });
}

double Timeline::idle_share() const {
  Index busy = 0;
  for (const auto& entries : stages) {
    for (const Entry& entry : entries) busy += entry.time.size();
  }
  return 1 - static_cast<double>(busy) / static_cast<double>(length * std::ssize(stages));
}

// Tasks carry their microbatch's number where there is room. Odd chunks are in lower case.
std::string Timeline::draw(int stage, Index most_columns) const {
  constexpr Index kLabelWidth = 3;
  const bool labelled = length * kLabelWidth <= most_columns;
  const Index columns = labelled ? length * kLabelWidth : std::min(length, most_columns);
  std::string line(columns, '.');
  for (const auto& [task, time] : stages[stage]) {
    const char letter = (task.chunk % 2 == 0 ? "FBIW" : "fbiw")[static_cast<int>(task.kind)];
    const Range cells{time.begin * columns / length, time.end * columns / length};
    std::string text = labelled ? letter + std::to_string(task.microbatch) : "";
    text.resize(cells.size(), labelled ? ' ' : letter);
    line.replace(cells.begin, cells.size(), text);
  }
  return line;
}

}  // namespace vit
