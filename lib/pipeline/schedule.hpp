// Pipeline schedules as data: what each stage computes, sends and receives, and in which buffers.
#pragma once

#include <cstdint>
#include <vector>

#include "lib/comm/group.hpp"
#include "lib/config/parallel_config.hpp"

namespace vit {

// The model is cut into stages x chunks parts, which the stages hold in turn.
struct PipelineShape {
  int stages = 1;
  int chunks = 1;  // on each stage
  int microbatches = 1;
};

struct StageTask {
  enum class Kind : std::uint8_t { forward, backward, backward_input, backward_weight };

  Kind kind;
  int microbatch;
  int chunk = 0;
  int tape = 0;     // holds the activations from forward to backward
  int mailbox = 0;  // holds the stream, or its gradient, from its arrival until it has been sent on
  int stash = 0;    // holds what backward_input leaves for backward_weight
};

struct Transfer {
  Message::Direction direction;
  int stage;  // the other one
  int microbatch;
  int mailbox = 0;
};

// The transfers start together, and once the receives have arrived the tasks run in turn.
struct Step {
  std::vector<Transfer> exchange;
  std::vector<StageTask> tasks;
};

struct StageSchedule {
  std::vector<Step> steps;
  int tapes = 0;  // the most microbatches that are alive at once, each chunk counted
  int mailboxes = 0;
  int stashes = 0;
};

using Schedule = std::vector<StageSchedule>;

Schedule training_schedule(PipelineKind kind, const PipelineShape& shape);
Schedule evaluation_schedule(const PipelineShape& shape);

}  // namespace vit
