#include <iostream>
#include <thread>

#include "apps/arguments.hpp"
#include "lib/base/error.hpp"
#include "lib/base/file.hpp"
#include "lib/base/text.hpp"
#include "lib/platform/cores.hpp"
#include "lib/platform/launcher.hpp"
#include "lib/platform/signals.hpp"

namespace vit {
namespace {

int run(int argc, const char* const* argv, const World& world) {
  Arguments arguments;
  world.run_or_fail_on_all_ranks([&] {
    arguments = parse_arguments(argc, argv);
    if (arguments.uses_ranks()) require_launcher_agrees(world.size());
  });
  if (!arguments.command || !arguments.command->about().saves) release_stop_signals();
  if (arguments.command) return arguments.command->run(arguments.config, world);
  answer(world, arguments.text);
  return 0;
}

// For an error that all ranks know of. The others wait, or mpirun could end rank 0 before it has spoken.
int stop(const World& world, const std::exception& error, int status) {
  if (is_stray_task(world.size())) {
    std::this_thread::sleep_for(std::chrono::seconds(1));
    return status;
  }
  world.run_or_fail_on_all_ranks([&] {
    if (world.rank() == 0) std::cerr << "error: " + escape_line(error.what()) + "\n";
  });
  return status;
}

// Several ranks that have bad arguments need MPI to report them once.
bool needs_mpi(int argc, const char* const* argv) try {
  return parse_arguments(argc, argv).uses_ranks();
} catch (const InputError&) {
  return launched_ranks() > 1;
}

}  // namespace
}  // namespace vit

int main(int argc, char** argv) try {
  vit::reserve_standard_streams();
  const bool with_mpi = vit::needs_mpi(argc, argv);
  if (!with_mpi && vit::launched_rank() > 0) return 0;  // the first rank answers
  if (with_mpi) vit::drop_openmp_binding();
  vit::catch_stop_signals();
  const vit::World world = with_mpi ? vit::World() : vit::World::alone();
  try {
    int status = 0;
    vit::World::guard([&] { status = vit::run(argc, argv, world); });
    return status;
  } catch (const vit::InputError& error) {
    return vit::stop(world, error, 2);
  } catch (const vit::RunError& error) {
    return vit::stop(world, error, 1);
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << vit::escape_line(vit::explain(error)) << '\n';
  return 1;
}
