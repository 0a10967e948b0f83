#include "lib/pipeline/stage.hpp"

#include <memory>

namespace vit {

void run_stage(const StageSchedule& schedule, Group& pipeline, const std::function<Tensor(const Transfer&)>& mailbox,
               const std::function<void(const StageTask&)>& run) {
  std::vector<std::shared_ptr<Pending>> sending(schedule.mailboxes);  // the exchange that last sent from each
  const auto claim = [&](int number) {
    if (sending[number]) sending[number]->wait();
  };
  std::vector<Message> messages;
  for (const Step& step : schedule.steps) {
    const auto exchange = std::make_shared<Pending>();
    Index sends = 0;
    messages.clear();
    for (const Transfer& transfer : step.exchange) {
      claim(transfer.mailbox);
      messages.push_back({transfer.direction, transfer.stage, mailbox(transfer)});
      if (transfer.direction == Message::Direction::receive) continue;
      sending[transfer.mailbox] = exchange;
      ++sends;
    }
    *exchange = pipeline.start(messages);
    if (sends == 0) exchange->wait();
    if (sends < std::ssize(messages)) exchange->wait_for_receives();
    for (const StageTask& task : step.tasks) {
      if (task.kind != StageTask::Kind::backward_weight) claim(task.mailbox);
      run(task);
    }
  }
  for (int number = 0; number < schedule.mailboxes; ++number) claim(number);
}

}  // namespace vit
