#include "lib/engine/console.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <cstdio>
#include <utility>

#include "lib/base/text.hpp"
#include "lib/base/units.hpp"
#include "lib/platform/terminal.hpp"

namespace vit {
namespace {

constexpr std::chrono::milliseconds kBarInterval{100};
constexpr std::chrono::seconds kLineInterval{10};

void draw(const std::string& line) {
  std::fputs(("\r\x1b[K" + line).c_str(), stdout);
  std::fflush(stdout);
}

}  // namespace

Console::Console(Style style)
    : style_(style),
      out_(std::make_shared<spdlog::logger>("out", std::make_shared<spdlog::sinks::stdout_sink_st>())),
      errors_(std::make_shared<spdlog::logger>("errors", std::make_shared<spdlog::sinks::stderr_sink_st>())) {
  out_->set_pattern("%v");
  errors_->set_pattern("%l: %v");
  for (const auto& logger : {out_, errors_}) {
    logger->flush_on(spdlog::level::info);
    logger->set_level(style == Style::silent ? spdlog::level::off : spdlog::level::info);
  }
}

Console::~Console() { erase_bar(); }

void Console::erase_bar() {
  if (std::exchange(bar_shown_, false)) draw("");
}

void Console::say(const std::string& text) {
  erase_bar();
  out_->info("{}", escape_lines(text));
}

void Console::warn(const std::string& text) {
  erase_bar();
  errors_->warn("{}", escape_line(text));
}

void Console::progress(const Task& task, const StepRecord& step, Index last_step) {
  // The mean is over about 20 steps, and forgets the first, which sets up caches.
  seconds_ += (step.seconds - seconds_) / static_cast<double>(std::clamp<Index>(steps_++, 1, 20));
  const bool due = Clock::now() - last_shown_ >= (style_ == Style::bar ? kBarInterval : kLineInterval);
  if (!due && steps_ > 1 && step.step < last_step) return;
  last_shown_ = Clock::now();

  const std::string text =
      fmt::format("epoch {}  step {}/{}  {}  {:.0f} {}/s  {} left", step.epoch, step.step, last_step,
                  loss_text(step.loss, task.figures(step.loss)), static_cast<double>(step.targets) / seconds_,
                  task.words().targets, format_duration(seconds_ * static_cast<double>(last_step - step.step)));
  if (style_ != Style::bar) return say(text);
  const std::size_t width = terminal_width() - 1;
  const std::size_t cells = std::min<std::size_t>(30, width - std::min(width, text.size() + 3));
  const std::string bar =
      fmt::format("[{:<{}}] ", std::string(cells * step.step / last_step, '#'), std::max<std::size_t>(cells, 1));
  draw(((cells > 0 ? bar : "") + text).substr(0, width));
  bar_shown_ = true;
}

}  // namespace vit
