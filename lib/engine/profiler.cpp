#include "lib/engine/profiler.hpp"

#include <filesystem>

#include "lib/base/file.hpp"
#include "lib/config/run_files.hpp"
#include "lib/profile/recording.hpp"

namespace vit {
namespace {

constexpr Index kWarmUpSteps = 2;  // which fill caches, and choose kernels
constexpr Index kRecordedSteps = 5;

}  // namespace

void Profiler::step(Index steps_left, const std::function<void()>& work) {
  Recorder* recorder = launch_.recorder();
  if (recorder == nullptr || reported_ || (skipped_++ < kWarmUpSteps && steps_left > 0)) return work();
  if (recorded_++ == 0) {
    world_.together([] {});  // so that the ranks' clocks start together
    recorder->restart();
  }
  recorder->set_recording(true);
  recorder->time({.kind = Span::Kind::step, .name = "step"}, work);
  recorder->set_recording(false);
}

void Profiler::report_if_due(bool ending) {
  if (reported_ || recorded_ < (ending ? 1 : kRecordedSteps)) return;
  reported_ = true;
  const Recording recording = collect(world_, launch_.recorder()->spans());
  world_.together([&] {
    if (world_.rank() != 0) return;
    const std::filesystem::path path = std::filesystem::path(config_.output.dir) / kTraceFile;
    launch_.console().say("\n" + profile_table(recording));
    std::filesystem::remove(path);
    File::create(path).append(profile_trace(recording));
    launch_.console().say("Perfetto opens the trace in " + path.string() + "\n");
  });
}

}  // namespace vit
