#pragma once

#include "lib/checkpoint/saver.hpp"
#include "lib/engine/run.hpp"

namespace vit {

// Decides when a run saves. All ranks make the same calls.
class Checkpointer {
 public:
  Checkpointer(Run& run, const RunRecord& record);

  std::string times() const;  // in words
  void save_if_due(bool stopping);
  void save(Saver::Pace pace = Saver::Pace::at_once);
  void finish() { saver_.finish(); }  // the one that is being written

 private:
  Run& run_;
  Saver saver_;
  Index saved_step_ = run_.step;
  Clock::time_point saved_ = Clock::now();
};

}  // namespace vit
