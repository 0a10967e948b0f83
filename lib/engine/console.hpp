#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "lib/engine/records.hpp"

namespace spdlog {
class logger;  // NOLINT(readability-identifier-naming)
}

namespace vit {

// What the user sees. Progress is one bar on a terminal, and a plain line now and then in a log.
class Console {
 public:
  enum class Style : std::uint8_t { silent, lines, bar };

  explicit Console(Style style);
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console();

  void say(const std::string& text);
  void warn(const std::string& text);
  void progress(const Task& task, const StepRecord& step, Index last_step);

 private:
  using Clock = std::chrono::steady_clock;

  void erase_bar();

  Style style_;
  std::shared_ptr<spdlog::logger> out_;
  std::shared_ptr<spdlog::logger> errors_;
  bool bar_shown_ = false;
  Clock::time_point last_shown_;
  Index steps_ = 0;
  double seconds_ = 0;  // the running mean of a step's time
};

}  // namespace vit
